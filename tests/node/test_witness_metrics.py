import math

from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.protocol.state import WitnessMetadata


def test_a_witness_reports_rates_over_this_epochs_recent_rounds():
    now = 0.0
    metrics = WitnessMetrics(lambda: now)
    assert metrics.metadata(1).loss == math.inf
    now = 500.0  # a long wait for the epoch is not counted
    for height in range(20):
        metrics.begin_round(height)
        metrics.trained(loss=3.0 - height / 8, seconds=1.5)
        metrics.held_result(tokens=4000 if height < 12 else 1000)
        metrics.downloaded(600)
        now += 2
        if height == 0:
            assert metrics.metadata(1) == WitnessMetadata(1, 2000, 300, 3.0, 0.75)
    assert metrics.metadata(20) == WitnessMetadata(20, 500, 300, 0.625, 0.75)
