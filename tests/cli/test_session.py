import os
import re
import signal

from chain_client.chain.tx import confirm
from tests.chain.support import RUN_FILE


def test_an_interrupted_command_prints_the_signature(cli, owner, monkeypatch):
    async def interrupt(*_, **__):
        os.kill(os.getpid(), signal.SIGINT)
        return 0, None

    cli("create-run", "--config-path", RUN_FILE, "--start")
    monkeypatch.setattr(confirm, "read_status", interrupt)
    *_, sent, last = cli("set-paused", code=3).err.splitlines()
    assert re.search(r"\w{80,}", sent)[0] in last


def test_shared_options(cli, refused, owner, network, monkeypatch):
    cli("create-run")
    assert os.environ["RUN_ID"] in refused("status", "--coordinator-program-id", owner.pubkey())
    assert "--rpc-3" in refused("status", "--rpc-3", "nowhere")
    assert "--rpc-2" in refused("status", "--ws-rpc-2", network.ws_url)
    assert "--max-priority-fee" in refused(
        "update-config", "--name", "n", "--priority-fee", 9, "--max-priority-fee", 1
    )
    for fee in ("1e3", "-1", "1_000", "0.5", "9" * 30):
        cli("tick", "--priority-fee", fee, code=2)
    monkeypatch.setenv("RPC_2", f'"{network.rpc_url}"')
    cli("status", "--rpc", f"{network.rpc_url}/no/such/path")
