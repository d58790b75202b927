import sys
from pathlib import Path

from tests.e2e.harness import ENDLESS, PATIENT


def test_noise_is_reported_and_honest_work_is_not(testbed):
    # A short memory makes each result mostly its own batch's, so the verdicts are clear from the first step.
    testbed.create_run(clients=3, steps=ENDLESS, compression_decay=0.5, base_lr=5e-4, **PATIENT)
    auditor, honest = testbed.client().start("--audit-percent", 100), testbed.client().start()
    noisy = testbed.client().start(command=[sys.executable, Path(__file__).with_name("noisy.py")])
    for client in (honest, noisy):
        auditor.wait_for("Judged", wallet=str(client.key))
    testbed.pause()
    clients = auditor, honest, noisy
    assert len({client.wait_for("Saved")["weights_hash"] for client in clients}) == 1

    verdicts = {(event["wallet"], event["verdict"]) for event in auditor.events("Judged")}
    assert verdicts == {(str(honest.key), "passed"), (str(noisy.key), "suspect")}
    assert {event["results"] for event in auditor.events("Applied")} == {3}
    assert not honest.events("Audited")
