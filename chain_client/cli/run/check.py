"""The `check-config` command, and how the other commands read a run file."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from chain_client.cli.common.options import Json
from chain_client.cli.common.output import note, report, say_json, warn
from chain_client.errors import UserError
from chain_client.protocol.variant import to_plain
from chain_client.runfile.findings import RunFileError
from chain_client.runfile.reader import RunFile, read_run_file


def check_config(
    file: Annotated[Path, typer.Argument(help="A run file, in TOML.", readable=False)], as_json: Json = False
) -> None:
    """Validate a run file: print its settings, or every error in it. Works offline."""
    run = checked_run_file(file, errors_as_json=as_json)
    values = {"config": to_plain(run.config), "model": to_plain(run.model)}
    warnings = [asdict(warning) for warning in run.warnings]
    report(as_json, {"valid": True, "faults": [], "warnings": warnings, **values}, _settings("", values))


def checked_run_file(path: Path, errors_as_json: bool = False) -> RunFile:
    """Prints each warning or error on a line of its own."""
    try:
        run = read_run_file(path)
    except RunFileError as error:
        if errors_as_json:
            say_json({"valid": False, "faults": list(map(asdict, error.errors)), "warnings": []})
        if len(error.errors) == 1:
            raise
        for finding in error.errors:
            note(str(finding))
        raise UserError(f"{path} has {len(error.errors)} errors; fix the keys listed above") from None
    for warning in run.warnings:
        warn(warning)
    return run


def _settings(key: str, value: Any) -> Iterator[str]:
    """Dotted keys and their values, which read back as the same run file."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _settings(f"{key}.{name}" if key else name, item)
    elif key.endswith(".Seeded"):
        yield f"{key} = {list(bytes.fromhex(value))}"
    elif isinstance(value, str | bool):
        yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
    elif value is not None:
        yield f"{key} = {value}"
