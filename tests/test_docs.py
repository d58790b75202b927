"""What the docs say that can be checked without running it: flags, imports and links."""

import ast
import re
import shlex

import pytest

from tests.guides import PAGES, ROOT, blocks
from tests.surface import commands

DEPLOYMENT = [ROOT / "deploy/chain-client.service"]
COMMANDS = dict(commands())


def command_lines(page):
    text = re.sub(r"\\\n\s*", "", page.read_text())
    yield from re.findall(r"(?m)^(?:\$ |ExecStart=\S*)chain-client (.*)$", text)
    yield from re.findall(r"`chain-client ([a-z][^`]*)`", text.replace("\n", " "))


def faults(line):
    words = re.split(r" (?:\|\|?|&&?|>) ", line)[0]
    words = shlex.split(words, comments=True)
    name = next((name for size in (2, 1) if (name := " ".join(words[:size])) in COMMANDS), None)
    if name is None:
        return [f"no command {words[0]}"]
    known = {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}
    flags = {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)}
    return [f"{name} has no {flag}" for flag in flags - known - {"--help"}]


def test_a_wrong_command_or_flag_is_noticed():
    assert faults("tran --run-id X") == ["no command tran"]
    assert faults("pool show --pol 0 | head -n 1") == ["pool show has no --pol"]


@pytest.mark.parametrize("page", [*PAGES, *DEPLOYMENT], ids=lambda page: page.name)
def test_commands_and_flags_exist(page):
    assert [fault for line in command_lines(page) for fault in faults(line)] == []


def test_every_page_with_a_script_has_a_test_that_plays_it():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    scripted = [str(page.relative_to(ROOT)) for page in PAGES if blocks(page, "sh")]
    assert [page for page in scripted if f'"{page}"' not in tests] == []


def test_every_command_is_in_the_docs():
    text = " ".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if not re.search(rf"[` ]{name.split()[-1]}[` \n]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_import_what_exists(page):
    for block in blocks(page, "python"):
        imports = [node for node in ast.parse(block).body if isinstance(node, ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], path
