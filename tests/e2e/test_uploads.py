"""Clients upload to stand-ins of the hub and of Google Cloud Storage, and others go on from there."""

import json
import re
import threading
from pathlib import Path

import pytest

from chain_client.protocol.model import P2PCheckpoint, P2PGcsCheckpoint, location_of
from chain_client.protocol.state import RunState
from tests.e2e.harness import ENDLESS, contents
from tests.standins.gcs import Gcs
from tests.standins.hub import READ_TOKEN, TOKEN, Hub
from tests.standins.server import CUT, DAMAGE

REPO = "member/uploads"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub() as server:
        server.commit(REPO, {})
        yield server.use(monkeypatch, tmp_path / "hub")


def as_uploaded(folder):
    return {
        name.replace("manifest.json", "chain-client.json"): data for name, data in contents(folder).items()
    }


def test_a_run_whose_clients_all_left_goes_on_from_an_upload(stage, hub, monkeypatch):
    stage.create_run(clients=2, steps=ENDLESS, round_witness_time=8)
    hub.fail("PUT /lfs", DAMAGE)
    first, other = stage.client().start("--hub-repo", REPO, "--keep-steps", 1), stage.client().start()
    reported = first.wait_for("Uploaded", lambda event: event["signature"])
    assert any("failed" in event["message"] for event in first.events("Trouble"))
    for client in (first, other):
        client.wait_for("Applied", lambda event: event["step"] > reported["step"])
        assert len(client.loaded()) == 1

    other.kill()
    waiting = stage.wait_for(
        lambda state: (
            state.coordinator.run_state is RunState.WaitingForMembers
            and len(state.clients_state.pending) == 1
        ),
        "the run to be short of a client",
    )
    step = waiting.coordinator.progress.step - 1
    assert first.wait_for("Uploaded", step=step)["signature"]
    first.kill()
    assert stage.state().coordinator.llm.checkpoint == P2PCheckpoint(REPO, hub.repository(REPO).head)

    hub.fail("GET .*safetensors", CUT)
    second = stage.client().start("--hub-repo", REPO)
    final = stage.wind_up(second)
    assert second.loaded() == [first.saved()[step]]
    assert stage.state().coordinator.llm.checkpoint == P2PCheckpoint(REPO, hub.repository(REPO).head)
    assert hub.repository(REPO).files == as_uploaded(final)

    fetched = json.loads(stage.command("fetch", "--out", "fetched", "--json").stdout)
    assert contents(stage.folder / fetched["folder"]) == contents(final)
    cached = json.loads(stage.command("predownload", "--model", "--json").stdout)
    assert contents(Path(cached["model"])) == as_uploaded(final)
    for client in (first, second):
        assert "Secret" not in client.log.read_text() + client.errors.read_text()

    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    (line,) = second.start("--hub-repo", REPO).finish(1).errors.read_text().splitlines()
    assert "write access" in line


@pytest.mark.slow
def test_a_stuck_upload_holds_up_neither_rounds_nor_an_exit(stage, hub):
    stage.create_run(clients=1, steps=ENDLESS)
    stuck = hub.fail("PUT /lfs", (over := threading.Event()).wait)
    client = stage.client().start("--hub-repo", REPO)
    client.wait_for("Saved", lambda _: stuck.hits and len(client.saved()) > 1)
    client.process.terminate()
    client.finish(143)
    over.set()
    assert not client.events("Uploaded") and stage.state().coordinator.llm.checkpoint.repo_id != REPO
    assert not list(client.checkpoint_dir.glob(".*-uploading"))


@pytest.mark.slow
def test_a_run_starts_from_a_bucket_and_ends_in_it(stage, monkeypatch):
    pytest.importorskip("google.cloud.storage")
    with Gcs() as gcs:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", gcs.key_file(stage.folder))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
        stage.write_run(clients=2, steps=70)
        for name, data in contents(stage.folder / "model").items():
            gcs.put("models", f"start/{name}", data)
        source = 'checkpoint.Gcs = { bucket = "models", prefix = "start" }'
        stage.run_file.write_text(re.sub(r"checkpoint\.Hub.*", source, stage.run_file.read_text()))
        stage.command("create-run", "--config-path", stage.run_file, "--open", "--start")
        gcs.fail("GET /download.*safetensors", CUT)
        gcs.fail("POST /upload.*multipart", 403, after=1)
        stage.command("predownload", "--model")
        downloads = len(gcs.asked("GET", "download.*safetensors"))

        clients = [stage.client().start("--gcs-bucket", "models", "--gcs-prefix", "tiny") for _ in range(2)]
        final = stage.finish(*clients)
        place = stage.state().coordinator.llm.checkpoint
        assert isinstance(place, P2PGcsCheckpoint) and place.prefix.startswith("tiny/step70-")
        assert [client.events("Uploaded")[-1]["location"] for client in clients] == [location_of(place)] * 2
        assert len(gcs.asked("GET", "download.*safetensors")) == downloads == 2
        assert [len(client.loaded()) for client in clients] == [1, 1]

        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        stage.command("fetch", "--out", "fetched")
        assert contents(stage.folder / "fetched/tiny-step70") == contents(final)
