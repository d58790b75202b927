import re

import pytest

import chain_client
from tests import cli_reference
from tests.surface import commands


def test_version(cli):
    assert cli("--version").out == f"chain-client {chain_client.__version__}\n"


def test_every_command_has_help_without_python_types_or_ranges(cli):
    for name in ("", *dict(commands())):
        text = cli(*name.split(), "-h").out
        assert f"chain-client {name}" in text
        assert not re.search(r"<(bool|int|float|str|path|list|parse)|[<>]=", text), name


def test_every_option_is_explained():
    bare = [
        (name, p.name) for name, command in commands() for p in command.params if not (p.help or p.hidden)
    ]
    assert bare == []


def test_limits_that_help_hides_still_apply(cli):
    cli("demo", "--help")
    assert "--clients" in cli("demo", "--clients", 33, code=2).err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("bal", "balance"), ("pool dep", "deposit"), ("train --env-file absent --run", "--run-id")],
)
def test_the_shell_completes_commands_and_flags(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_CHAIN_CLIENT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"chain-client {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    completed = cli()
    assert (completed.out.split(), completed.err) == ([offered], "")


def test_the_reference_is_current():
    assert cli_reference.PAGE.read_text() == cli_reference.updated(), "run `python -m tests.cli_reference`"
