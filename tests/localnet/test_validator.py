"""The launcher's handling of its process, against a stand-in, and the real validator where there is one."""

import asyncio
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest
from solana.rpc.async_api import AsyncClient
from solders.pubkey import Pubkey

from localnet import program_path, validator
from localnet.catalog import PROGRAM_IDS
from localnet.errors import LocalnetError
from localnet.network import serve


class StandIn:
    def __init__(self, report):
        self.report = report

    def __getitem__(self, key):
        return json.loads(self.report.read_text())[key]

    async def assert_gone(self):
        arguments = self["arguments"]
        assert not Path(arguments[arguments.index("--ledger") + 1]).parent.exists()
        await until(lambda: not any(map(is_alive, self["pids"])))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110  Other processes offer no event to wait for.
            await asyncio.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    executable = tmp_path / validator.EXECUTABLE
    script = Path(__file__).with_name("stand_in_validator.py")
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_REPORT", str(tmp_path / "report.json"))
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", "healthy")
    return StandIn(tmp_path / "report.json")


async def test_auto_starts_the_validator_with_our_programs_and_waits_for_a_slot(stand_in):
    async with serve(port=0) as network, aiohttp.ClientSession() as http:
        assert network.backend == "validator"
        reply = await http.post(network.rpc_url, json={"method": "getSlot"})
        assert (await reply.json())["result"] == 2
    for name, address in PROGRAM_IDS.items():
        assert f"--bpf-program {address} {program_path(name)}" in " ".join(stand_in["arguments"])
    await stand_in.assert_gone()


async def test_auto_takes_the_embedded_network_for_another_speed(stand_in):
    async with serve(port=0, speed=2) as network:
        assert network.backend == "embedded"
    assert not stand_in.report.exists()


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [("crash", r"exited with code 1 \(Error: failed to start validator\)"), ("unhealthy", "was not ready")],
)
async def test_a_failed_start_is_one_line_and_leaves_nothing(stand_in, monkeypatch, behaviour, message):
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", behaviour)
    if behaviour == "unhealthy":
        monkeypatch.setattr(validator, "START_SECONDS", 0.5)
    with pytest.raises(LocalnetError, match=message):
        async with serve(port=0):
            pass
    # On a loaded machine the time can run out before the stand-in has done anything.
    if stand_in.report.exists():
        await stand_in.assert_gone()


async def test_a_validator_that_ignores_sigterm_is_killed(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", "stubborn")
    monkeypatch.setattr(validator, "STOP_SECONDS", 0.2)
    async with serve(port=0):
        pass
    await stand_in.assert_gone()


async def test_a_validator_that_dies_is_reported(stand_in):
    async with serve(port=0) as network:
        os.kill(stand_in["pids"][0], signal.SIGKILL)
        with pytest.raises(LocalnetError, match="exited with code -9"):
            await network.wait()
    await stand_in.assert_gone()


async def test_interrupting_the_command_while_it_waits_stops_the_validator(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", "unhealthy")
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "chain_client", "localnet", "--port", "0"
    )
    try:
        await until(lambda: stand_in.report.exists() or command.returncode is not None)
    finally:
        assert command.returncode is None, "the command exited by itself"
        command.send_signal(signal.SIGINT)
    assert await command.wait() == 0
    await stand_in.assert_gone()


@pytest.mark.skipif(not shutil.which(validator.EXECUTABLE), reason="solana-test-validator is not on the PATH")
async def test_the_real_validator_loads_our_programs():
    async with serve(port=0, backend="validator") as network, AsyncClient(network.rpc_url) as client:
        for address in PROGRAM_IDS.values():
            assert (await client.get_account_info(Pubkey.from_string(address))).value.executable
