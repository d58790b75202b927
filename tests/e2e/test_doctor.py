import json

import pytest

from tests.e2e.harness import ENDLESS, PATIENT


def test_it_reaches_the_members_and_foresees_their_fees(stage):
    stage.create_run(clients=2, steps=ENDLESS, **PATIENT)
    one, other = stage.client().start(), stage.client().start()
    one.wait_for("Trained", step=20)

    def examine():
        shown = json.loads(stage.command("doctor", "--json").stdout)
        return shown, {finding["check"]: finding for finding in shown["checks"]}

    async def spent_by_both(connection):
        return sum([2 * 10**9, *[-await connection.balance(client.key) for client in (one, other)]])

    shown, checks = examine()
    spent, coordinator = stage.on_chain(spent_by_both), stage.state().coordinator
    assert checks["peers"]["detail"] == "reached 2 of the 2 tried"
    seconds = coordinator.run_state_start_unix_timestamp - coordinator.epoch_state.start_timestamp
    assert shown["lamports_a_day"] == pytest.approx(spent / 2 / seconds * 86400, rel=0.4)

    other.kill()
    peers = examine()[1]["peers"]
    assert (peers["verdict"], peers["detail"][:18]) == ("warning", "reached 1 of the 2")
