"""A real client's metrics and event log, against what the chain says."""

import json
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.harness import ENDLESS, wait_until

OPENING_BALANCE = 10**9


def test_the_metrics_agree_with_the_chain(stage):
    stage.create_run(clients=2, steps=ENDLESS)
    stage.as_owner(lambda run: [run.set_future_epoch_rates(1000, None)])
    client = stage.client(OPENING_BALANCE).start("--metrics-local-port", 0, "--events-dir", "events")
    stage.client().start()
    announcement = client.wait_for("Notice", lambda event: "metrics are at" in event["message"])
    address = re.search(r"http://127\.0\.0\.1:\d+", announcement["message"])[0]

    with httpx.Client(base_url=address, timeout=None, trust_env=False) as http:

        def scrape():
            families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
            return {
                " ".join([sample.name.removeprefix("psyche_"), *sample.labels.values()]): sample.value
                for family in families
                for sample in family.samples
            }

        client.wait_for("Earned", lambda event: event["points"])
        working = wait_until(lambda: (found := scrape()).get("bandwidth_bytes_per_second") and found)
        assert (working["clients"], working["peer_connections"]) == (2, 1)
        assert working["participating_in_round witness"] == 1
        assert working["tokens_per_second"] > 0

        # A pause holds everything still. The balance is read every half minute.
        state = stage.pause()
        client.wait_for("PhaseChanged", run_state="Paused")

        def balance_is_read():
            lamports = stage.on_chain(lambda connection: connection.balance(client.key))
            readings = len(client.events("BalanceRead"))
            if client.events("BalanceRead")[-1]["lamports"] == lamports:
                return lamports
            wait_until(lambda: len(client.events("BalanceRead")) > readings)
            return None

        balance = wait_until(balance_is_read)
        scraped, health = scrape(), http.get("/health").raise_for_status().json()

    coordinator, trained = state.coordinator, client.events("Trained")
    landed = [witness.metadata.step for witness in stage.witnesses() if witness.signer == client.key]
    points = state.clients_state.find(bytes(client.key)).earned
    assert min(points, len(landed), OPENING_BALANCE - balance) > 0
    expected = {
        f"client_info tiny {client.key}": 1,
        "run_state Paused": 1,
        "participating_in_round not_in_round": 1,
        "round_step": coordinator.progress.step,
        "epoch": coordinator.progress.epoch,
        "clients": len(coordinator.epoch_state.clients),
        "points_earned": points,
        "witnesses_landed_total": len(landed),
        "last_witnessed_step": max(landed),
        "balance_lamports": balance,
        "fees_lamports_total": OPENING_BALANCE - balance,
        "training_loss": trained[-1]["loss"],
        "tokens_trained_total": len(trained) * 16 * coordinator.llm.max_seq_len,
    }
    assert {name: scraped[name] for name in expected} == expected
    assert 0 < scraped["results_counted_total"] <= scraped["results_published_total"] == len(trained)
    assert (health["healthy"], health["run_state"], health["step"]) == (
        True,
        "Paused",
        expected["round_step"],
    )

    client.process.terminate()
    client.finish(143)
    files = sorted((stage.folder / "events" / str(client.key)).iterdir())
    filed = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert files[-1].name.endswith(f"-epoch{coordinator.progress.epoch}.jsonl")
    assert [e | {"time": 0} for e in filed] == [e | {"time": 0} for e in client.events()[-len(filed) :]]
