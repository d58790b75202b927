"""Clients upload to stand-ins of the hub and of Google Cloud Storage, and others go on from there."""

import re
import threading

import pytest

from chain_client.protocol.model import P2PGcsCheckpoint, location_of
from tests.e2e.harness import ENDLESS, REPO, contents
from tests.standins.gcs import Gcs
from tests.standins.server import CUT


@pytest.mark.slow
def test_a_stuck_upload_holds_up_neither_rounds_nor_an_exit(testbed, hub):
    testbed.create_run(clients=1, steps=ENDLESS)
    stuck = hub.fail("PUT /lfs", (over := threading.Event()).wait)
    client = testbed.client().start("--hub-repo", REPO)
    client.wait_for("Saved", lambda _: stuck.hits and len(client.saved()) > 1)
    client.process.terminate()
    client.finish(143)
    over.set()
    assert not client.events("Uploaded") and testbed.state().coordinator.llm.checkpoint.repo_id != REPO
    assert not list(client.checkpoint_dir.glob(".*-uploading"))


@pytest.mark.slow
def test_a_run_starts_from_a_bucket_and_ends_in_it(testbed, monkeypatch):
    pytest.importorskip("google.cloud.storage")
    with Gcs() as gcs:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", gcs.key_file(testbed.folder))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
        testbed.write_run(clients=2, steps=70)
        for name, data in contents(testbed.folder / "model").items():
            gcs.put("models", f"start/{name}", data)
        source = 'checkpoint.Gcs = { bucket = "models", prefix = "start" }'
        testbed.run_file.write_text(re.sub(r"checkpoint\.Hub.*", source, testbed.run_file.read_text()))
        testbed.command("create-run", "--config-path", testbed.run_file, "--open", "--start")
        gcs.fail("GET /download.*safetensors", CUT)
        gcs.fail("POST /upload.*multipart", 403, after=1)
        testbed.command("predownload", "--model")
        downloads = len(gcs.asked("GET", "download.*safetensors"))

        clients = [testbed.client().start("--gcs-bucket", "models", "--gcs-prefix", "tiny") for _ in range(2)]
        final = testbed.finish(*clients)
        place = testbed.state().coordinator.llm.checkpoint
        assert isinstance(place, P2PGcsCheckpoint) and place.prefix.startswith("tiny/step70-")
        assert [client.events("Uploaded")[-1]["location"] for client in clients] == [location_of(place)] * 2
        assert len(gcs.asked("GET", "download.*safetensors")) == downloads == 2
        assert [len(client.loaded()) for client in clients] == [1, 1]

        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        testbed.command("fetch", "--out", "fetched")
        assert contents(testbed.folder / "fetched/tiny-step70") == contents(final)
