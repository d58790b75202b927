from dataclasses import replace

import pytest

from chain_client.protocol.costs import observed_round_seconds, transactions_a_day
from tests.protocol import states


@pytest.mark.parametrize(
    ("rounds", "elapsed", "seconds"),
    [(2, 620, None), (20, 800, 40), (10, 2500, 250), (16, 9000, 302), (0, 9000, None)],
    ids=["mostly Warmup", "many rounds", "long rounds", "a stall", "no round"],
)
def test_a_long_warmup_does_not_pass_for_slow_rounds(rounds, elapsed, seconds):
    state = states.warmup(1, warmup_time=600, max_round_train_time=300)
    for _ in range(rounds + 1):
        state = states.next_round(state)
    now = state.coordinator.epoch_state.start_timestamp + elapsed
    assert observed_round_seconds(replace(state.coordinator, run_state_start_unix_timestamp=now)) == seconds


def test_a_days_transactions():
    # Ten epochs of 86 rounds. Each round has two witnesses and a tick, shared among four.
    config = replace(
        states.CONFIG, epoch_time=8300, cooldown_time=30, waiting_for_members_extra_time=10, witness_nodes=2
    )
    assert transactions_a_day(config, 4, 100) == pytest.approx(10 * (86 * 3 / 4 + 2 + 2 / 4))
