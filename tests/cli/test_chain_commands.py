import json
import subprocess
import sys

from solders.keypair import Keypair

from chain_client.chain.programs.authorizer import find_authorization
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.tx.sender import Sender
from chain_client.chain.wallet import load_wallet
from chain_client.protocol.state import CoordinatorProgress, RunMetadata
from chain_client.protocol.version import CLIENT_VERSION
from chain_client.runfile.reader import read_run_file
from tests.chain.support import RUN_FILE, SAMPLE, fresh_id, identity


def run_file(tmp_path, *replacements):
    text = RUN_FILE.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    (tmp_path / "run.toml").write_text(text)
    return tmp_path / "run.toml"


def test_one_command_makes_a_run_that_anyone_can_join(cli, owner, on_chain, tmp_path):
    created = cli("create-run", "--config-path", RUN_FILE, "--open", "--start", "--json")
    assert created.err.startswith("Using a local network at http://127.0.0.1:")
    assert f"{owner.pubkey()} pays" in created.err
    assert (created.json["open"], created.json["rent_lamports"]) == (True, 830_244_480 + 2_094_960)

    guest = ("-w", tmp_path / "guest.json")
    cli("keygen", guest[1])
    cli("airdrop", "1", *guest)
    assert "not joined" in cli("status", *guest).out

    async def join(connection):
        run, sender = (
            await Run.find(connection, created.json["run_id"]),
            Sender(connection, load_wallet(guest[1])),
        )
        grant = await find_authorization(connection, run.join_authority, sender.payer.pubkey())
        await sender.send([run.join(identity(sender), grant)])

    on_chain(join)
    shown = cli("status", "--json", *guest).json
    assert (shown["state"], shown["client_version"]) == ("WaitingForMembers", CLIENT_VERSION)
    assert shown["coordinator_account"] == created.json["coordinator_account"]
    assert shown["wallet"]["joined_for_next_epoch"]
    assert "1 waiting, 2 needed" in cli("status").out
    assert "even without --open" in cli("create-run", "-r", fresh_id()).err


def test_a_run_made_step_by_step(cli, refused, owner, stored, tmp_path):
    run_id = cli("create-run", "-c", "test", "--json").json["run_id"]
    assert "not configured" in cli("status").out
    assert "update-config" in refused("set-paused", "--resume")
    assert "nothing to pause" in refused("set-paused")
    assert "change nothing" in refused("update-config", "--name", "")

    path = run_file(tmp_path, ("checkpoint.Hub", "checkpoint.P2P"))
    metadata = ("--name", "n" * 64, "--description", "d" * 280, "--num-parameters", 7, "--vocab-size", 256)
    assert len(cli("update-config", "--config-path", path, *metadata, "--json").json["signatures"]) == 2
    assert stored(run_id).coordinator.model == read_run_file(path).model
    assert "first start" in refused("update-config", "--restart-from-step", 4)

    assert cli("set-paused", "--resume", "--json").json["state"] == "WaitingForMembers"
    assert "only a paused run" in refused("set-paused", "--resume")
    assert "set-paused" in refused("update-config", "--switch-to-hub", "--name", "lost")
    cli("update-config", "--vocab-size", 0)
    assert "is Paused" in cli("set-paused").out

    assert "below total_steps" in refused("update-config", "--restart-from-step", 1000)
    changed = cli("update-config", "--switch-to-hub", "--restart-from-step", 4, "--client-version", "v2")
    assert "will not train" in changed.err
    state = stored(run_id)
    assert (state.coordinator.model, state.client_version) == (SAMPLE.model, "v2")
    assert state.coordinator.progress == CoordinatorProgress(0, 4, 8 + 10 + 13)
    assert state.metadata == RunMetadata("n" * 64, "d" * 280, 7, 0)


def test_nothing_is_spent_on_a_run_that_would_fail(cli, refused, owner, on_chain, tmp_path):
    taken = cli("create-run", "-r", fresh_id(), "--json").json["run_id"]
    before = on_chain(lambda connection: connection.balance(owner.pubkey()))
    for options, message in [
        (("-r", taken), "is taken"),
        (("-r", "x" * 33), "33 bytes"),
        (("-c", "v" * 97), "97 bytes"),
        (("--start",), "--config-path"),
        (("--open", "--join-authority", Keypair().pubkey()), "only the join authority"),
        (("--config-path", tmp_path / "absent.toml"), "cannot be read"),
        (("--treasurer-index", 0), "of no use alone"),
        (("--treasurer-collateral-mint", owner.pubkey()), "is not a token's mint"),
        (
            ("--start", "--config-path", run_file(tmp_path, ("total_steps = 1000", "total_steps = 1"))),
            "at once",
        ),
    ]:
        assert message in refused("create-run", *options)
    assert on_chain(lambda connection: connection.balance(owner.pubkey())) == before


def test_a_stranger(cli, refused, owner, tmp_path):
    cli("create-run")
    stranger = ("-w", tmp_path / "stranger.json")
    address = cli("keygen", stranger[1], "--json").json["address"]
    assert "has 0 SOL, and creating the run needs 0.83" in refused("create-run", "-r", fresh_id(), *stranger)
    assert "ask for more" in refused("airdrop", "0.000000001", *stranger)
    for command in (("set-paused",), ("update-config", "--name", "mine")):
        assert f"is owned by {owner.pubkey()}" in refused(*command, *stranger)
    assert "not authorised" in cli("status", *stranger).out

    granted = cli("join-authorization-create", "--authorizer", address, "--json").json
    assert cli("status", "--json", *stranger).json["wallet"]["authorization"] == granted["authorization"]
    assert "already" in cli("join-authorization-create", "--authorizer", address).out
    secret = str(Keypair())
    assert secret[:20] not in cli("join-authorization-create", "--authorizer", secret, code=2).err


def test_status_needs_no_wallet_and_keeps_strings_text(cli, refused, owner, tmp_path, monkeypatch):
    cli("create-run", "--config-path", run_file(tmp_path, ("clip_grad_norm = 1.0", "clip_grad_norm = inf")))
    hostile = "\x1b[2J[red]\nOwner  me\u202e"
    cli("update-config", "--name", hostile)
    monkeypatch.delenv("WALLET_PRIVATE_KEY_PATH")
    assert r"\x1b[2J[red]\nOwner  me\u202e" in cli("status").out
    shown = cli("status", "--json").json
    assert (shown["metadata"]["name"], shown["wallet"]) == (hostile, None)
    assert "there is no run 'absent'" in refused("status", "-r", '"absent"')
    assert "there is no wallet" in refused("status", "-w", tmp_path / "absent.json")


def test_watch_prints_each_change_and_needs_no_torch(cli, owner):
    cli("create-run", "--config-path", RUN_FILE, "--start")
    code = "import sys; sys.modules['torch'] = None; from chain_client.cli.main import main; main()"
    command = [sys.executable, "-c", code, "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["state"] == "WaitingForMembers"
            cli("set-paused")
            assert json.loads(watcher.stdout.readline())["state"] == "Paused"
        finally:
            watcher.kill()


def test_check_config_prints_a_file_that_reads_the_same(cli, tmp_path):
    http = 'Http = { location = { SingleUrl = "https://a.example/é" }, token_size_in_bytes = "TwoBytes", '
    path = run_file(
        tmp_path, ('Local = "/srv/tokens"', f"{http}shuffle = {{ Seeded = {list(range(32))} }} }}")
    )
    (tmp_path / "again.toml").write_text(cli("check-config", path).out, encoding="utf-8")
    assert read_run_file(tmp_path / "again.toml") == read_run_file(path)


def test_check_config_warns_with_0_and_lists_faults_with_1(cli, tmp_path):
    warned = cli("check-config", run_file(tmp_path, ("percent = 0", "percent = 5")), "--json")
    assert warned.err.startswith("warning: config.verification_percent")
    assert (warned.json["valid"], warned.json["config"]["verification_percent"]) == (True, 5)

    path = run_file(tmp_path, ("cooldown_time = 10", "cooldown_time = 0"), ("clip_grad_norm", "clip"))
    failed = cli("check-config", path, "--json", code=1)
    keys = ["model.LLM.optimizer.Distro.clip", "config.cooldown_time"]
    assert [fault["key"] for fault in failed.json["faults"]] == keys
    assert [line.split(":")[0] for line in failed.err.splitlines()] == [*keys, "error"]
