"""`chain-client dashboard` as a process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.chain.support import API_KEY
from tests.observe.dashboard.support import TIMEOUT


def test_it_serves_until_ctrl_c_and_refuses_a_damaged_history_in_one_line(network):
    rpc = f"{network.rpc_url}/?api-key={API_KEY}"
    command = [sys.executable, "-m", "chain_client", "dashboard", "--rpc", rpc, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            printed = json.loads(process.stdout.readline())
            reply = httpx.get(f"{printed['url']}/api/runs", timeout=TIMEOUT, trust_env=False)
            process.send_signal(signal.SIGINT)
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()
    assert (reply.status_code, reply.json()["runs"]) == (200, [])
    assert API_KEY not in reply.text

    history = Path(printed["history"])
    assert history.name == "dashboard.sqlite3"
    assert any(history.is_relative_to(os.environ[name]) for name in ("XDG_CACHE_HOME", "HOME"))
    history.write_text("not a database " * 100)
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert str(history) in line
