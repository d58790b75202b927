"""Finding the binaries, and making them."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from localnet import catalog, program_path
from localnet.build import build_all, build_program
from localnet.errors import LocalnetError
from tests.localnet.programs.harness import COORDINATOR, meta, with_account

needs_compiler = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["ziglang", "elftools"])), reason="needs ziglang and pyelftools"
)


def test_the_error_for_an_unknown_program_lists_the_choices():
    with pytest.raises(LocalnetError, match=r"'bank'.*coordinator, authorizer"):
        program_path("bank")


def test_the_error_for_a_missing_binary_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setattr(catalog, "BINARIES", tmp_path)
    with pytest.raises(LocalnetError, match=r"pip install \."):
        program_path("coordinator")


def test_importing_the_package_is_light():
    script = "import sys, localnet; print(*{'solders', 'aiohttp', 'elftools'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@needs_compiler
def test_the_binaries_under_test_are_those_of_the_source(tmp_path):
    built = build_all(tmp_path)
    stale = [path.stem for path in built if path.read_bytes() != program_path(path.stem).read_bytes()]
    assert [path.stem for path in built] == list(catalog.PROGRAM_IDS)
    assert not stale, "run `python -m localnet.build`"


@needs_compiler
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("int entrypoint(void) { return undeclared; }", "does not compile"),
        ("int calls; int entrypoint(void) { return calls++; }", "no writable globals"),
        ("int rand(void); int entrypoint(void) { return rand(); }", "rand is not defined"),
        ("int other(void) { return 0; }", "no `entrypoint`"),
        ("int entrypoint(int i) { volatile char big[5000]; big[i] = 1; return big[0]; }", "stack"),
    ],
)
def test_what_the_vm_cannot_run_fails_to_build(tmp_path, source, complaint):
    (tmp_path / "program.c").write_text(source)
    with pytest.raises(LocalnetError, match=complaint):
        build_program(tmp_path / "program.c")


@needs_compiler
def test_another_program_can_own_a_run(chain, run):
    relay = Pubkey.new_unique()
    chain.svm.add_program(relay, build_program(Path(__file__).with_name("relay.c")))
    authority, _ = Pubkey.find_program_address([b"relay"], relay)

    def relayed(call):
        accounts = with_account(call, 0, authority, flags="").accounts
        return Instruction(relay, bytes(8) + call.data, [meta(COORDINATOR), *accounts])

    chain.do(run.init_coordinator(main_authority=authority))
    assert chain.send(run.set_future_epoch_rates(1)).result == 2003
    chain.do(relayed(run.set_future_epoch_rates(1)))
    assert run["nonce"] == 1
    assert chain.send(relayed(run.set_paused(True))).result == 6015  # the callee's error passes through
