"""Clients that come late, leave and return. A dead one is accused from height 2, and replaced an epoch on."""

import json
import signal
from statistics import fmean

from chain_client.protocol import model
from chain_client.protocol.state import ClientState, RunState
from chain_client.protocol.witness import health_score
from tests.e2e.harness import ENDLESS, PATIENT, contents

# Slower rounds leave the processor to the client that is starting.
UNHURRIED = {"round_witness_time": 8}


def keys(entries):
    return {entry.id.signer for entry in entries}


def dropped(state):
    epoch = state.coordinator.epoch_state
    return keys(
        client for client in (*epoch.clients, *epoch.exited_clients) if client.state is ClientState.Dropped
    )


def test_one_client_trains_three_epochs_and_its_owner_fetches_the_model(stage):
    stage.create_run(clients=1, steps=ENDLESS, epoch_time=31, warmup_time=30, max_round_train_time=30)
    assert "no snapshot yet" in stage.command("fetch", code=1).stderr
    client = stage.client().start()
    client.wait_for("PhaseChanged", epoch=3)
    client.wait_for("Trained", lambda event: event["step"] > 20)
    losses = [event["loss"] for event in client.events("Trained")]
    assert fmean(losses[-3:]) < losses[0] - 1

    assert "its own wallet" in stage.command("train", "-w", client.wallet_file, code=1).stderr

    step = stage.pause().coordinator.progress.step - 1
    assert client.checkpoint(step).exists()  # so it is safe to stop a client once the run shows as paused
    fetched = json.loads(stage.command("fetch", "--out", "fetched", "--json").stdout)
    assert fetched["step"] == step
    assert contents(stage.folder / fetched["folder"]) == contents(client.checkpoint(step))
    assert "its owner" in stage.command("fetch", "-w", client.wallet_file, code=1).stderr

    workers = client.workers()
    client.process.terminate()
    client.finish(128 + signal.SIGTERM)
    assert workers and not any(worker.is_running() for worker in workers)


def test_a_run_fills_up_and_newcomers_get_the_model_from_peers(stage):
    stage.create_run(clients=2, steps=ENDLESS, **UNHURRIED)
    first = stage.client().start()
    first.wait_for("Joined")
    first.kill()
    first.start().wait_for("Loaded", lambda _: len(first.loaded()) == 2)
    state = stage.state()
    assert state.coordinator.run_state is RunState.WaitingForMembers
    assert keys(state.clients_state.pending) == {bytes(first.key)}
    assert len(first.events("Joined")) == 1

    second = stage.client().start()
    first.wait_for("PhaseChanged", epoch=1)
    phases = list(dict.fromkeys(event["run_state"] for event in first.events("PhaseChanged", epoch=0)))
    assert phases == ["WaitingForMembers", "Warmup", "RoundTrain", "RoundWitness", "Cooldown"]

    stage.wait_for_epoch_of(first, second)
    (stage.folder / "model" / "model.safetensors").unlink()
    newcomers = [stage.client().start() for _ in range(2)]
    stage.wait_for_epoch_of(first, second, *newcomers)
    assert any(e["clients"] < e["pending"] for e in first.events("PhaseChanged") if e["clients"])
    for newcomer in newcomers:
        assert newcomer.loaded()[0] in first.saved().values()
    stage.wind_up(first, second, *newcomers)


def test_too_few_clients_are_all_listed_as_pending(stage):
    stage.create_run(clients=15, steps=10)
    clients = [stage.client().start() for _ in range(2)]
    state = stage.wait_for(lambda state: len(state.clients_state.pending) == 2, "two joins")
    assert keys(state.clients_state.pending) == {bytes(client.key) for client in clients}
    assert stage.state().coordinator.run_state is RunState.WaitingForMembers


def test_one_witness_vouches_for_five_clients_with_a_sample_each(stage):
    sizes = {"global_batch_size_start": 5, "global_batch_size_end": 5}
    stage.create_run(clients=5, steps=ENDLESS, witness_nodes=1, **sizes, **PATIENT)
    clients = [stage.client().start() for _ in range(5)]

    def score(state):
        witnesses = state.coordinator.epoch_state.current_round.witnesses
        return sum(health_score([w.participant_bloom for w in witnesses], bytes(c.key)) for c in clients)

    state = stage.wait_for(lambda state: score(state) == 5, "a filter with all five")
    assert len(state.coordinator.epoch_state.current_round.witnesses) == 1


def test_two_of_three_report_a_dead_client_and_go_on_until_it_rejoins(stage):
    stage.create_run(
        clients=3, steps=ENDLESS, min_clients=2, epoch_time=100_000, warmup_time=600, **UNHURRIED
    )
    *survivors, victim = (stage.client().start() for _ in range(3))
    stage.wait_for_epoch_of(*survivors, victim)
    victim.kill()
    state = stage.wait_for(dropped, "an accusation")
    assert dropped(state) == {bytes(victim.key)}
    assert state.coordinator.epoch_state.current_round.height >= 2
    step = stage.wait_for_epoch_of(*survivors).coordinator.progress.step
    assert survivors[0].wait_for("Applied", step=step)["results"] == 2
    assert stage.state().coordinator.progress.epoch == 0

    victim.start().wait_for("Joined", lambda _: len(victim.events("Joined")) > 1)
    stage.wind_up(*survivors, victim)


def test_a_death_among_three_with_two_witnesses_ends_the_epoch_until_another_comes(stage):
    stage.create_run(
        clients=3, steps=ENDLESS, witness_nodes=2, epoch_time=100_000, warmup_time=600, **UNHURRIED
    )
    *survivors, victim = (stage.client().start() for _ in range(3))
    stage.wait_for_epoch_of(*survivors, victim)
    victim.kill()
    for run_state in ("Cooldown", "WaitingForMembers"):
        survivors[0].wait_for("PhaseChanged", lambda event: event["step"] > 1, run_state=run_state)
    replacement = stage.client().start()
    assert stage.wait_for_epoch_of(*survivors, replacement).coordinator.progress.epoch == 1
    stage.wind_up(*survivors, replacement)


def test_deaths_in_warmup(stage):
    # The wait gives us time to stop a client between its join and Warmup.
    stage.create_run(
        clients=2, steps=ENDLESS, waiting_for_members_extra_time=20, warmup_time=600, epoch_time=100_000
    )

    def join_and_die():
        client = stage.client().start()
        client.wait_for("Joined")
        client.kill()
        return client

    # Everyone leaves, and one returns to find that the other has not.
    returner, gone = join_and_die(), join_and_die()
    assert stage.wait_for_phase(RunState.Warmup)
    returner.start()
    replacement = stage.client().start()
    replacement.wait_for("PhaseChanged", run_state="Warmup", epoch=0)
    state = stage.wait_for(dropped, "an accusation")
    assert dropped(state) == {bytes(gone.key)}
    assert state.coordinator.epoch_state.current_round.height == 2
    assert stage.wait_for_epoch_of(returner, replacement).coordinator.progress.epoch == 1
    stage.wind_up(returner, replacement)


def test_when_every_holder_has_left_the_chain_returns_to_the_hub_and_we_do_not(stage):
    stage.create_run(clients=1, steps=ENDLESS)
    holder = stage.client().start()
    holder.wait_for("Applied")
    step = stage.pause().coordinator.progress.step - 1
    holder.wait_for("Saved", step=step)
    holder.kill()
    stage.as_owner(lambda run: [run.set_paused(False)])

    newcomer = stage.client().start()
    newcomer.wait_for("Trouble", lambda event: "--allow-restart" in event["message"])
    assert isinstance(stage.state().coordinator.llm.checkpoint, model.HubCheckpoint)
    assert newcomer.loaded() == []
    assert stage.state().coordinator.progress.step == step + 1

    newcomer.kill()
    newcomer.start("--allow-restart").wait_for("Trained")
    assert newcomer.loaded() == holder.loaded()[:1]
    assert any("given up" in event["message"] for event in newcomer.events("Trouble"))
