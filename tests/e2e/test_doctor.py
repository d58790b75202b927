import json

from tests.e2e.harness import ENDLESS, PATIENT


def test_it_tells_who_is_in_reach_and_foresees_the_fees(stage):
    stage.create_run(clients=2, steps=ENDLESS, **PATIENT)
    one, other = stage.client().start(), stage.client().start()
    one.wait_for("Trained", step=30)
    other.kill()  # which also holds the run still, as no round times out

    shown = json.loads(stage.command("doctor", "--json").stdout)
    (peers,) = (finding for finding in shown["checks"] if finding["check"] == "peers")
    assert (peers["verdict"], peers["detail"][:18]) == ("warning", "reached 1 of the 2")

    async def spent_by_each(connection):
        return 10**9 - sum([await connection.balance(client.key) for client in (one, other)]) / 2

    coordinator = stage.state().coordinator
    seconds = coordinator.run_state_start_unix_timestamp - coordinator.epoch_state.start_timestamp
    ratio = shown["lamports_a_day"] / (stage.on_chain(spent_by_each) / seconds * 86400)
    print(f"estimated over spent: {ratio:.2f}")
    assert 0.5 < ratio < 1.2  # on a fast clock or a busy machine, both clients often tick
