import os
import signal
import stat

import pytest
from solders.keypair import Keypair

from chain_client.chain.programs.authorizer import EVERYONE
from chain_client.chain.tx import confirm
from chain_client.cli.run.list_runs import choose_run
from chain_client.errors import UserError
from chain_client.node.access import AccessPolicy
from tests.chain.support import RUN_FILE, fresh_id


def test_authorizations_and_a_long_list_of_delegates(cli, refused, owner, stranger):
    cli("create-run")
    grant, master = ("--join-authority", owner.pubkey()), ("--authorizer", stranger.address)
    keys = [str(Keypair().pubkey()) for _ in range(60)]

    def delegate(*options):
        return cli("join-authorization-delegate", *grant, *stranger.flag, *options, "--json").json

    assert "never authorized" in refused("join-authorization-delete", *master)
    assert "never authorized everyone" in refused("join-authorization-read", *grant)
    assert not cli("can-join", *stranger.flag, "--json", code=1).json["can_join"]
    cli("join-authorization-create", *master)
    cli("can-join", *stranger.flag)

    assert len(delegate("--delegates-added", *keys, keys[0], "--priority-fee", 1)["signatures"]) == 3
    assert delegate("--delegate-added", keys[5], "--delegate-added", keys[6])["signatures"] == []
    assert cli("join-authorization-read", *grant, *master, "--json").json["delegates"] == keys
    cli("can-join", "--address", keys[-1], *master)
    delegate("--delegates-clear", "--delegates-added", ",".join(keys[:2]))
    assert "not made it a delegate" in refused("can-join", "--address", keys[-1], *master)
    cli("join-authorization-delegate", *grant, *stranger.flag, code=2)

    assert "is now switched off" in cli("join-authorization-delete", *master).out
    assert "switched off" in refused("can-join", "--address", keys[0], *master)
    cli("join-authorization-create", "--authorizer", EVERYONE)
    assert "can still join" in cli("join-authorization-delete", *master).err
    assert delegate("--delegates-clear")["delegates"] == []


def test_tick_and_close(cli, refused, owner, stored, on_chain):
    run_id = cli("create-run", "--config-path", RUN_FILE, "--start", "--json").json["run_id"]
    nonce = cli("json-dump-run").json["coordinator_account"]["nonce"]
    assert len(cli("tick", "--count", 2, "--ms-interval", 0, "--json").json["signatures"]) == 2
    assert cli("json-dump-run").json["coordinator_account"]["nonce"] == nonce + 2
    assert "set-paused" in refused("close-run")
    cli("set-paused")
    assert "Halted" in refused("tick")
    cli("close-run", "--dry-run")
    assert stored(run_id).coordinator.run_state == "Paused"
    assert cli("close-run", "--json").json["returned_lamports"] == 830_244_480 + 2_094_960
    assert on_chain(lambda connection: connection.balance(owner.pubkey())) > 1_999_000_000
    assert "there is no run" in refused("status")


def test_runs_are_listed_and_chosen(cli, owner, stranger, on_chain, tmp_path):
    def choose(policy):
        return on_chain(
            lambda connection: choose_run(connection, owner.pubkey(), None, owner.pubkey(), policy)
        )

    cli("airdrop", "2")
    (file := tmp_path / "run.toml").write_text(RUN_FILE.read_text().replace("/srv/tokens", "/"))
    foreign, ours, unstarted = sorted(fresh_id() for _ in range(3))
    cli("create-run", "-r", foreign, "--config-path", file, "--start", "-c", "v1")
    cli("create-run", "-r", ours, "--config-path", file, "--start")
    cli("create-run", "-r", unstarted, "--config-path", file)
    only = ("--authorizer", owner.pubkey())
    assert "No run under way admits" in cli("list-runs", *only).out

    cli("join-authorization-create", *only)
    (env := tmp_path / "client.env").write_text(f"WALLET_PRIVATE_KEY_PATH={stranger.path}\n")
    assert cli("list-runs", *only, "--env-file", env, "--json").json == {"runs": []}
    _, first, second = cli("list-runs", *only).out.splitlines()
    assert first.startswith(foreign)
    assert first.endswith("it is for client version 'v1'")
    assert second.split() == [
        ours,
        "WaitingForMembers",
        "0/2",
        "waiting",
        "0:10:00",
        "-",
        "can",
        "train",
        "it",
    ]
    assert choose(AccessPolicy(True)) == ours
    with pytest.raises(UserError, match="--allow-path does not cover"):
        choose(AccessPolicy(False))


def test_a_bad_master_key_names_its_variable(cli, owner, monkeypatch):
    monkeypatch.setenv("AUTHORIZER", "bad")
    assert "AUTHORIZER" in cli("list-runs", code=2).err


def test_an_interrupted_command_prints_the_signature(cli, owner, monkeypatch):
    async def interrupt(*_, **__):
        os.kill(os.getpid(), signal.SIGINT)
        return 0, None

    cli("create-run", "--config-path", RUN_FILE, "--start")
    monkeypatch.setattr(confirm, "read_status", interrupt)
    *_, sent, last = cli("set-paused", code=3).err.splitlines()
    signature, waiting = sent.removeprefix("Sent ").split("; ")
    assert waiting.startswith("waiting")
    assert f"it is not known whether transaction {signature} landed" in last


def test_shared_options(cli, refused, owner, network, monkeypatch):
    cli("create-run")
    assert "there is no run" in refused("status", "--coordinator-program-id", owner.pubkey())
    assert "--rpc-3 is not an HTTP URL" in refused("status", "--rpc-3", "nowhere")
    assert "give --rpc-2 too" in refused("status", "--ws-rpc-2", network.ws_url)
    assert "above the cap" in refused(
        "update-config", "--name", "n", "--priority-fee", 9, "--max-priority-fee", 1
    )
    for fee in ("1e3", "-1", "1_000", "0.5", "9" * 30):
        cli("tick", "--priority-fee", fee, code=2)
    monkeypatch.setenv("RPC_2", f'"{network.rpc_url}"')
    cli("status", "--rpc", f"{network.rpc_url}/no/such/path")


def test_a_peer_key_is_secret_unless_asked_for(cli, refused, tmp_path, monkeypatch):
    created = cli("create-static-p2p-identity", path := tmp_path / "peer.key")
    secret = path.read_bytes().hex()
    public = bytes(Keypair.from_seed(path.read_bytes()).pubkey()).hex()
    assert (public in created.out, secret in created.out + created.err) == (True, False)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "already exists" in refused("create-static-p2p-identity", path)
    assert cli("show-static-p2p-identity", path, "--json").json == {"public_key": public, "secret_key": None}
    assert "no peer key" in refused("show-static-p2p-identity")
    monkeypatch.setenv("RAW_IDENTITY_SECRET_KEY", secret)
    assert secret in cli("show-static-p2p-identity", "--show-secret").out
