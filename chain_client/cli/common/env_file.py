"""The env files of Psyche's run-manager."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from chain_client.chain.wallet import PATH_VARIABLE, RAW_KEY_VARIABLE
from chain_client.cli.common.output import warn
from chain_client.errors import UserError
from chain_client.text import UNREADABLE, as_text

_MAX_BYTES = 256 << 10
_SETTING = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=(.*)", re.ASCII | re.IGNORECASE)
_QUOTED = re.compile(r"""(?:"(.*?)"|'(.*?)'|\u201c(.*?)\u201d|\u2018(.*?)\u2019)\s*(?:#.*)?""")
# Psyche's documentation uses these names too.
_OTHER_WALLET_PATHS = ("WALLET_PATH", "WALLET_FILE")


def read_env_file(path: Path) -> dict[str, str]:
    """The last value of each name. No message quotes the file, which may hold a key."""
    settings = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        # A pasted line can bring spaces that do not show.
        line = line.replace("\xa0", " ").replace("\ufeff", "").replace("\u200b", "").strip()
        if not line or line.startswith("#"):
            continue
        if setting := _SETTING.fullmatch(line):
            settings[setting[1].upper()] = value = _value(setting[2])
            if UNREADABLE in value:
                raise UserError(f"{path}, line {number}, is not UTF-8; save the file as UTF-8")
        else:
            warn(f"{path}, line {number}, is not NAME=value, and was skipped")
    if not settings:
        raise UserError(f"{path} sets nothing; an env file has lines such as RPC=http://127.0.0.1:8899")
    if not settings.get(PATH_VARIABLE) and not settings.get(RAW_KEY_VARIABLE):
        for name in filter(settings.get, _OTHER_WALLET_PATHS):
            settings[PATH_VARIABLE] = settings[name]
    return settings


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot read the env file {path}: {cause}; check --env-file") from None
    text = as_text(content)
    if len(content) > _MAX_BYTES or "\0" in text:
        raise UserError(f"{path} is not an env file: it is too large, or not text; check --env-file")
    return text.removesuffix("\x1a")


def _value(text: str) -> str:
    if quoted := _QUOTED.fullmatch(text.strip()):
        return next(part for part in quoted.groups() if part is not None)
    return re.sub(r"\s#.*", "", text).strip().strip('"')


def _load(context: typer.Context, path: Path | None) -> Path | None:
    """Runs before the other options are read, so that they find the file's values in the environment."""
    if path is None:
        return None
    settings = read_env_file(path)
    if settings.get("SCRATCH_DIR"):
        warn("SCRATCH_DIR has no effect: there is no container to mount it in")
    before = {name: os.environ.get(name) for name in settings}
    # As bytes, because the locale's encoding may lack a value's characters.
    os.environb.update({name.encode(): value.encode() for name, value in settings.items()})

    def restore() -> None:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    context.call_on_close(restore)
    return path


EnvFile = Annotated[
    Path | None,
    typer.Option(
        "--env-file",
        is_eager=True,
        callback=_load,
        readable=False,
        help="NAME=value lines. They override the environment, and flags override them.",
    ),
]
