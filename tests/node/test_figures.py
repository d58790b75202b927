import math

from chain_client.node.onchain.balance import Purse
from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.protocol.state import WitnessMetadata


def test_a_witness_reports_rates_over_this_epochs_recent_rounds():
    now = 0.0
    meter = WitnessMetrics(lambda: now)
    assert meter.metadata(1).loss == math.inf
    now = 500.0  # a long wait for the epoch is not counted
    for height in range(20):
        meter.begin_round(height)
        meter.trained(loss=3.0 - height / 8, seconds=1.5)
        meter.held_result(tokens=4000 if height < 12 else 1000)
        meter.downloaded(600)
        now += 2
        if height == 0:
            assert meter.metadata(1) == WitnessMetadata(1, 2000, 300, 3.0, 0.75)
    assert meter.metadata(20) == WitnessMetadata(20, 500, 300, 0.625, 0.75)


def test_the_wallet_warns_hours_before_it_runs_dry_and_not_after_a_top_up():
    purse = Purse()
    assert purse.warning(0, 100_890_880) is None
    assert purse.warning(3600, 90_890_880) is None
    assert "about 3.0 more hours" in purse.warning(7200, 60_890_880)
    assert purse.warning(7300, 70_890_880) is None
    assert "at most 3 more transactions" in Purse().warning(0, 890_880 + 15_000)
