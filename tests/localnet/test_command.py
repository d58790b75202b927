import re
import signal
import subprocess
import sys

import pytest

from localnet.errors import LocalnetError
from localnet.network import serve
from localnet.ports import claim_pair

COMMAND = [sys.executable, "-m", "chain_client", "localnet", "--backend", "embedded"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_its_urls_and_stops_cleanly(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--port", "0"], **pipes) as process:
        try:
            lines = process.stdout.readline() + process.stdout.readline()
        finally:
            process.send_signal(number)
        assert (process.wait(30), process.stderr.read()) == (0, "")
    rpc, websocket = re.fullmatch(
        r"RPC +http://127.0.0.1:(\d+)\nWebSocket +ws://127.0.0.1:(\d+)\n", lines
    ).groups()
    assert int(websocket) == int(rpc) + 1


def test_a_busy_port_gets_one_line():
    with claim_pair(0) as (first, _):
        port = first.getsockname()[1]
        result = subprocess.run(
            [*COMMAND, "--port", str(port), "--json"], capture_output=True, text=True, timeout=60
        )
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: port {port} is in use; choose another with --port.*\n", result.stderr)


async def test_a_busy_websocket_port_is_named():
    with claim_pair(0) as (first, _):
        port = first.getsockname()[1]
        first.close()
        with pytest.raises(LocalnetError, match=f"port {port + 1} is in use"):
            async with serve(port, backend="embedded"):
                pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"speed": speed}, "give --speed from") for speed in (0, -1, 1e9, float("nan"), float("inf"))),
        *(({"port": port}, "give --port from") for port in (-1, 65535)),
        ({"backend": "mainnet"}, "choose auto, embedded or validator"),
        ({"backend": "validator", "speed": 2}, "only in real time"),
        ({"backend": "validator"}, "not on the PATH"),
    ],
)
async def test_bad_options_name_their_fix(options, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LocalnetError, match=message):
        async with serve(**{"port": 0, **options}):
            pass
