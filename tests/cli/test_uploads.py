import pytest
from huggingface_hub import constants

from chain_client.cli.train.options.client import ClientOptions
from chain_client.errors import UserError
from chain_client.node.upload_backends import LONGEST_PREFIX, GcsBackend, HubBackend
from chain_client.protocol.checkpoint_choice import CheckpointId
from trainer.models import gcs, gcs_upload


@pytest.fixture(autouse=True)
def credentials(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(gcs, "require_library", lambda: None)
    monkeypatch.setenv("HF_TOKEN", "hf_Secret")
    monkeypatch.setenv(gcs.CREDENTIALS, "key.json")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({}, None),
        ({"hub_repo": "", "gcs_bucket": '""'}, None),
        ({"hub_repo": ' "Org/model-1.5"\r'}, HubBackend("Org/model-1.5")),
        ({"gcs_bucket": "models"}, GcsBackend("models")),
        ({"gcs_bucket": "models", "gcs_prefix": "/runs/one/"}, GcsBackend("models", "runs/one")),
    ],
)
def test_the_target(options, target):
    assert ClientOptions(**options).upload_backend() == target


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"hub_repo": "org/model", "gcs_bucket": "models"}, "--hub-repo.*--gcs-bucket"),
        ({"gcs_prefix": "runs"}, "--gcs-bucket"),
        ({"hub_repo": "hf_Secret"}, "--hub-repo"),
        ({"hub_repo": "https://huggingface.co/org/model"}, "--hub-repo"),
        ({"hub_repo": "org/" + "m" * 61}, "65 bytes"),
        ({"gcs_bucket": "gs://models"}, "--gcs-bucket"),
        ({"gcs_bucket": "b" * 65}, "65 bytes"),
        ({"gcs_bucket": "models", "gcs_prefix": "a/../b"}, "--gcs-prefix"),
        ({"gcs_bucket": "models", "gcs_prefix": "\udcff"}, "--gcs-prefix"),
        ({"gcs_bucket": "models", "gcs_prefix": "é" * 21}, "42 bytes"),
    ],
)
def test_refusals(options, named):
    with pytest.raises(UserError, match=named) as raised:
        ClientOptions(**options).upload_backend()
    assert "Secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "variable"),
    [({"hub_repo": "org/model"}, "HF_TOKEN"), ({"gcs_bucket": "models"}, gcs.CREDENTIALS)],
)
def test_an_upload_needs_credentials(monkeypatch, options, variable):
    monkeypatch.delenv(variable)
    with pytest.raises(UserError, match=variable):
        ClientOptions(**options).upload_backend()


def test_the_chain_holds_the_longest_prefix_at_the_last_step(monkeypatch, tmp_path):
    monkeypatch.setattr(gcs_upload, "upload", lambda *_: None)
    last = CheckpointId(0, 2**32 - 1, 0, bytes(32), bytes(32))
    assert len(GcsBackend("models", "p" * LONGEST_PREFIX).upload(tmp_path, "run", last, None).prefix) == 64
