"""The examples in the README and the guides, run as written against a local network."""

import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path

import pytest

from chain_client import Client
from tests.e2e.harness import PATIENT
from tests.guides import ROOT, blocks, play, run_python


def call(network, wallet, request):
    async def connected():
        async with Client(network.rpc_url, wallet) as client:
            return await request(client)

    return asyncio.run(connected())


def test_running_a_run(testbed):
    testbed.write_run(clients=2, steps=5)
    testbed.owner_file.unlink()  # the guide creates it
    play("docs/running-a-run.md", testbed.folder, testbed.network)
    account = call(testbed.network, None, lambda client: client.read_run("my-run"))
    assert account.state.coordinator.run_state == "WaitingForMembers"


@pytest.mark.slow  # the default tests already run `doctor` and `train`
def test_joining_a_run(testbed):
    testbed.run_id = "my-run"
    testbed.create_run(clients=1, steps=5, **PATIENT)
    play("docs/joining-a-run.md", testbed.folder, testbed.network)
    (manifest,) = Path.home().parent.rglob("my-run-step5/manifest.json")
    assert json.loads(manifest.read_text())["step"] == 5


def test_paying_contributors(testbed):
    testbed.write_run(clients=1, steps=5, **PATIENT)
    testbed.owner_file.unlink()  # the guide creates it
    play("docs/paying-contributors.md", testbed.folder, testbed.network)
    rewards = call(testbed.network, testbed.folder / "client.json", lambda client: client.run_rewards("paid"))
    assert (rewards.claimed, rewards.owed) == (Decimal("12.5"), 0)


def test_depositing_with_the_commands_and_from_python(start_network, tmp_path, monkeypatch):
    network, wallet = start_network(20), tmp_path / "wallet.json"
    play("docs/depositing.md", tmp_path, network)
    pool = call(network, wallet, lambda client: client.read_pool(7))
    assert (pool.deposited, pool.extracted, pool.rewards.paid_in, pool.rewards.claimed) == (250, 200, 10, 10)

    call(network, wallet, lambda client: client.create_pool(0, pool.mint, cap=100))
    monkeypatch.chdir(tmp_path)
    example = blocks("docs/python.md", "python")[0]
    assert 'Client("localhost"' in example
    run_python(example.replace('"localhost"', repr(network.rpc_url)))
    assert call(network, wallet, lambda client: client.position(0)).deposited == Decimal("12.5")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_readmes_first_command_works_in_a_clone(tmp_path, user_environment):
    """Uses the package index. Installs the current torch version first, which pip has probably cached."""
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    script = f"pip install torch=={version('torch').partition('+')[0]}\n{blocks('README.md', 'sh')[0]}"
    variables = user_environment | {"PATH": f"{tmp_path / 'venv/bin'}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euc", script], cwd=tmp_path / "clone", env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]  # the demo fails unless its clients' weights match
