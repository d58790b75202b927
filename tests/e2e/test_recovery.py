"""Kills, pauses, stalls and outages. Each run must end with the same bytes on every client."""

import shutil
import signal
import sys
import time
from collections import Counter

import psutil
import pytest

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.tx.sender import Sender
from chain_client.node.checkpoint.store import CheckpointStore
from chain_client.protocol.model import HubCheckpoint
from chain_client.protocol.state import RunState
from tests.e2e.harness import CONFIG, ENDLESS, PATIENT, SPEED, contents
from tests.e2e.proxy import Proxy
from trainer.models.random_init import write_llama


def test_a_client_killed_in_any_phase_comes_back_with_the_same_weights(stage):
    long_enough_to_hit = {"round_witness_time": 8, "cooldown_time": 20, "waiting_for_members_extra_time": 20}
    stage.create_run(clients=3, steps=ENDLESS, min_clients=2, **long_enough_to_hit)
    bystander, _, victim = clients = [stage.client().start() for _ in range(3)]
    for phase in ("RoundTrain", "RoundWitness", "Cooldown", "WaitingForMembers", "Warmup"):
        stage.wait_for_epoch_of(*clients)
        if phase == "Warmup":  # which ends as soon as all are ready
            stage.wait_for(
                lambda state: (
                    state.coordinator.run_state is RunState.Cooldown and len(state.clients_state.pending) == 3
                ),
                "three joins",
            )
            bystander.process.send_signal(signal.SIGSTOP)
        stage.wait_for_phase(RunState(phase))
        victim.kill()
        bystander.process.send_signal(signal.SIGCONT)
        loads = len(victim.loaded())
        victim.start().wait_for("Loaded", lambda _, loads=loads: len(victim.loaded()) > loads)
    stage.wait_for_epoch_of(*clients)
    stage.wind_up(*clients)


def test_a_pause_loses_no_training_though_every_client_restarts(stage):
    stage.create_run(clients=3, steps=ENDLESS, round_witness_time=4)
    clients = [stage.client().start() for _ in range(3)]
    clients[0].wait_for("Applied", results=3)
    step = stage.pause().coordinator.progress.step - 1
    (trained,) = {client.wait_for("Saved", step=step)["weights_hash"] for client in clients}
    assert trained != clients[0].loaded()[0]
    for client in clients:
        client.kill()
    shutil.rmtree(clients[2].checkpoint_dir)  # on a new machine, with the wallet alone
    with (clients[1].checkpoint(step) / "model.safetensors").open("r+b") as damaged:
        damaged.seek(-4, 2)
        damaged.write(b"rot!")
    for client in clients:
        client.start()
    final = contents(stage.wind_up(*clients))
    assert [client.loaded()[-1] for client in clients] == [trained] * 3

    shutil.rmtree(clients[0].checkpoint_dir)
    assert "nobody in reach has its final weights" in clients[0].start().finish(1).errors.read_text()
    clients[1].start("--linger", 600)
    clients[1].wait_for("Finished", lambda _: len(clients[1].events("Finished")) == 2)
    assert contents(clients[0].start("--linger", 0).finish().checkpoint(stage.steps)) == final


def test_the_owner_can_change_the_model_and_a_member_cannot(stage):

    stage.create_run(clients=1, steps=ENDLESS)
    write_llama(stage.folder / "other", seed=1)
    client = stage.client().start()
    client.wait_for("Applied")

    async def overwrite(connection):
        run = await Run.find(connection, stage.run_id)
        await Sender(connection, client.wallet).send([run.checkpoint(client.key, HubCheckpoint("./other"))])

    stage.pause()
    stage.on_chain(overwrite)
    stage.command("set-paused", "--resume")
    stage.wait_for_epoch_of(client)
    assert len(client.loaded()) == 1

    trained = client.wait_for("Saved", step=stage.pause().coordinator.progress.step - 1)["weights_hash"]
    for loads, model in enumerate(("./other", "./model"), 2):  # the owner thinks better of it
        stage.edit_run(repo_id=model)
        stage.command("update-config", "--config-path", stage.run_file)
        client.wait_for("Loaded", lambda _, loads=loads: len(client.loaded()) == loads)
    assert client.loaded()[-1] == trained

    write_llama(stage.folder / "third", seed=2, hidden=16)
    stage.edit_run(repo_id="./third")
    stage.command("update-config", "--config-path", stage.run_file)
    assert '"hidden_size": 16' in (stage.wind_up(client) / "config.json").read_text()


def test_a_stalled_client_and_a_stalled_network_only_delay_the_run(stage):
    stage.create_run(clients=2, steps=ENDLESS, round_witness_time=4)
    clients = [stage.client().start() for _ in range(2)]
    for process in (clients[1].process, stage.network.process):
        stage.wait_for_epoch_of(*clients)
        process.send_signal(signal.SIGSTOP)
        time.sleep(2.5 * CONFIG["max_round_train_time"] / SPEED)
        process.send_signal(signal.SIGCONT)
    stage.wait_for_epoch_of(*clients)

    clients[0].workers()[0].kill()
    clients[0].wait_for("Trouble", lambda event: "was killed" in event["message"])
    clients[0].wait_for("Loaded", lambda _: len(clients[0].events("Probed")) > 1)
    stage.wind_up(*clients)


def test_the_first_rpc_dies_with_a_witness_in_flight_and_it_lands_once(stage):
    stage.create_run(clients=3, steps=12, **PATIENT)
    with Proxy(stage.network.rpc_url, dies_at_witness=4) as proxy:
        fallback = ["--ws-rpc", proxy.ws_url, "--rpc-2", stage.network.rpc_url]
        clients = [
            stage.client().start(*fallback, rpc=proxy.url),
            *(stage.client().start() for _ in range(2)),
        ]
        stage.finish(*clients)
        assert proxy.dead
    assert any("meanwhile" in event["message"] for event in clients[0].events("Trouble"))
    reports = stage.witnesses()
    steps = Counter(report.metadata.step for report in reports if report.signer == clients[0].key)
    assert steps == dict.fromkeys(range(1, 13), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_leaves_the_last_checkpoint_whole(stage):
    stage.create_run(clients=1, steps=ENDLESS)
    client = stage.client().start()
    client.wait_for("Saved")
    client.workers()[0].rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    (line,) = client.finish(1).errors.read_text().splitlines()
    assert "cannot save" in line
    last = max(client.saved())
    assert (
        max(int(folder.name.partition("-step")[2]) for folder in client.checkpoint_dir.glob("tiny-*")) == last
    )

    async def is_intact(connection):

        account = str((await Run.find(connection, stage.run_id)).account_address)
        return (
            CheckpointStore(client.checkpoint_dir, "tiny", account, "reader", None)
            .snapshots()[-1]
            .is_intact()
        )

    assert stage.on_chain(is_intact)
