"""The real hub client, uploading to a stand-in server on loopback."""

import random
import threading

import pytest

from tests.standins.hub import READ_TOKEN, TOKEN, Hub
from tests.standins.server import CUT, DAMAGE
from trainer.errors import TrainerError
from trainer.models import hub_upload
from trainer.models.transfer import no_progress

REPO = "owner/model"
SHARDS = {f"model-0000{n}-of-00002.safetensors": random.Random(n).randbytes(100_000) for n in (1, 2)}
MODEL = {"config.json": b"{}", "model.safetensors.index.json": b"{}"} | SHARDS
BEFORE = {"README.md": b"A card", "config.json": b"{}", "model.safetensors": b"of an earlier step"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub() as server:
        server.commit(REPO, BEFORE)
        yield server.use(monkeypatch, tmp_path)


@pytest.fixture
def upload(tmp_path):
    (tmp_path / "model").mkdir()
    for name, data in MODEL.items():
        (tmp_path / "model" / name).write_bytes(data)
    return lambda progress=no_progress: hub_upload.upload(REPO, tmp_path / "model", "step 9", progress)


def test_one_commit_replaces_the_weights_and_keeps_the_card(hub, upload):
    repository, seen = hub.repository(REPO), []
    assert upload(lambda *now: seen.append(now)) == repository.head
    assert repository.files == MODEL | {"README.md": b"A card"}
    assert seen == sorted(seen) and seen[-1] == (200_004, 200_004) != seen[-2]
    assert upload() == repository.head
    assert repository.titles == ["initial commit", "step 9"]


def test_a_broken_transfer_is_retried_without_output(hub, upload, capfd, caplog):
    fault = hub.fail("PUT /lfs", CUT, after=1)
    upload()
    assert fault.hits == 1 and hub.repository(REPO).files.items() >= MODEL.items()
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    ("request_line", "fault", "after"),
    [("PUT /lfs", DAMAGE, 1), ("POST .*/commit/", CUT, 0), ("/commit/", 500, 0)],
)
def test_a_failed_upload_changes_nothing_and_the_next_sends_only_the_rest(
    hub, upload, request_line, fault, after
):
    hub.fail(request_line, fault, after=after)
    with pytest.raises(TrainerError, match="owner/model") as raised:
        upload()
    assert "Secret" not in str(raised.value)
    assert hub.repository(REPO).files == BEFORE
    upload()
    assert len(hub.asked("PUT", "lfs")) == 2 + after


def test_a_server_that_stops_answering_times_out(hub, upload, monkeypatch):
    monkeypatch.setattr("trainer.hub._TIMEOUT_SECONDS", 2.0)
    hub.fail("/commit/", (over := threading.Event()).wait)
    with pytest.raises(TrainerError, match="ReadTimeout"):
        upload()
    over.set()


def test_another_commit_meanwhile_cannot_mix_two_steps(hub, upload):
    theirs = BEFORE | {"config.json": b"[]"}
    hub.fail("PUT /lfs", lambda: hub.commit(REPO, theirs))
    with pytest.raises(TrainerError, match="committed"):
        upload()
    assert hub.repository(REPO).commits[upload()].items() >= MODEL.items()


def test_a_commit_that_lacks_a_file_is_a_failure(hub, upload):
    hub.repository(REPO).ignored = tuple(SHARDS)
    with pytest.raises(TrainerError, match="gitignore"):
        upload()


@pytest.mark.parametrize(
    ("repo", "token", "message"),
    [
        (REPO, READ_TOKEN, "HF_TOKEN.*write"),
        (REPO, "hf_SecretThatWasRevoked", "HF_TOKEN.*write"),
        (REPO, "hf_Secret\u00e9", "HF_TOKEN"),
        ("owner/absent", TOKEN, "owner/absent.*create"),
    ],
)
def test_the_check_finds_who_may_write(hub, monkeypatch, repo, token, message):
    hub_upload.check_access(REPO)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(TrainerError, match=message) as raised:
        hub_upload.check_access(repo)
    assert "Secret" not in str(raised.value)
