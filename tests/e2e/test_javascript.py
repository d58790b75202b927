"""Anchor's own JavaScript client, which shares no code with ours, against our IDLs, programs and server."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from chain_client import idl

CLIENT = Path(__file__).with_name("javascript")
RUN_FILE = Path(__file__).parents[1] / "runfile" / "run.toml"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def node_modules(user_environment, pytestconfig, tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node and npm are not on the PATH")
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("javascript") if cache else tmp_path_factory.mktemp("javascript")
    shutil.copy(CLIENT / "package.json", folder)
    install = [
        "npm",
        "install",
        "--ignore-scripts",
        "--omit=optional",
        "--prefer-offline",
        "--no-audit",
        "--no-package-lock",
    ]
    patience = ["--fetch-retries=0", "--fetch-timeout=20000"]
    # npm needs the user's settings to find its registry. With all in place already, it does nothing.
    options = {"cwd": folder, "env": user_environment, "capture_output": True, "text": True, "timeout": 180}
    try:
        result = subprocess.run([*install, *patience], **options)
    except subprocess.TimeoutExpired:
        pytest.skip("the npm registry is too slow")
    if result.returncode:
        pytest.skip(f"npm could not install @coral-xyz/anchor: {result.stderr[:200]}")
    return folder / "node_modules"


def test_anchor_joins_a_run_and_is_notified(node_modules, network, tmp_path, user_environment):
    run_id, wallet = uuid.uuid4().hex, tmp_path / "owner.json"
    chain_client = sys.executable, "-m", "chain_client"
    as_owner = "--rpc", network.rpc_url, "-w", wallet
    run(*chain_client, "keygen", wallet)
    run(*chain_client, "airdrop", "5", *as_owner)
    run(*chain_client, "create-run", "--run-id", run_id, "--config-path", RUN_FILE, "--open", *as_owner)

    environment = {**user_environment, "NODE_PATH": os.fspath(node_modules)}
    arguments = network.rpc_url, Path(idl.__file__).parent, run_id
    seen = json.loads(run("node", CLIENT / "join.js", *arguments, env=environment))

    assert seen["runId"] == run_id
    assert (seen["rosterBefore"], seen["rosterNotified"]) == ([], [seen["user"]])
    assert seen["refusal"] == "SignerMismatch"
    assert seen["simulationLogs"][-1].endswith("success")
    assert seen["newestSignature"] == seen["signature"]
    assert seen["instruction"] == "joinRun"
