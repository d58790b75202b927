"""The real hub client against a stand-in server on loopback."""

import json
import random
import threading

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.standins.hub import Hub
from tests.standins.server import CUT
from trainer.errors import TrainerError
from trainer.models import hub_download
from trainer.models.hub_download import check_model, fetch_config, fetch_model, fetch_side_file

LLAMA = '{"model_type": "llama"}'
UNWANTED = dict.fromkeys(
    ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], "x"
)


def index(name):
    return {"config.json": LLAMA, "model.safetensors.index.json": json.dumps({"weight_map": {"w": name}})}


REPOS = {
    "whole": {"config.json": LLAMA, "model.safetensors": "w", "tokenizer.json": "t"} | UNWANTED,
    "sharded": index("part[1].safetensors") | {"part[1].safetensors": "w"} | UNWANTED,
    "hostile": index("modeling.py") | UNWANTED,
    "pickled": {"config.json": LLAMA} | UNWANTED,
    "bare": UNWANTED,
    "tuned": {"config.json": LLAMA, "model.safetensors": "w", "parallelism_data.json": "{}"},
}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        for name, files in (REPOS | {"gated": {}}).items():
            server.commit(f"owner/{name}", files)
        server.repository("owner/gated").gated = True
        yield server.use(monkeypatch, tmp_path)


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def test_only_what_training_needs_is_fetched(capfd):
    assert names(fetch_config("owner/whole", None).parent) == ["config.json"]
    assert names(fetch_model("owner/whole", None)) == ["config.json", "model.safetensors", "tokenizer.json"]
    sharded = ["config.json", "model.safetensors.index.json", "part[1].safetensors"]
    assert names(fetch_model("owner/sharded", None)) == sharded
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("fetch", [lambda repo: fetch_config(repo).parent, fetch_model])
def test_the_planners_table_is_fetched_with_the_config(fetch):
    assert "parallelism_data.json" in names(fetch("owner/tuned"))


def test_a_pinned_revision_stays_and_a_branch_that_moves_mixes_nothing(hub):
    first = hub.repository("owner/whole").head
    later = {"config.json": LLAMA + "\n", "model.safetensors": "later"}
    hub.fail("GET .*config.json", lambda: hub.commit("owner/whole", later))
    assert (fetch_model("owner/whole") / "model.safetensors").read_text() == "w"
    assert (fetch_model("owner/whole") / "model.safetensors").read_text() == "later"
    assert (fetch_model("owner/whole", first) / "model.safetensors").read_text() == "w"


def test_a_broken_download_resumes(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    weights, seen = random.Random(0).randbytes(20_000), []
    hub.commit("owner/large", {"config.json": LLAMA, "model.safetensors": weights})
    hub.fail("GET .*safetensors", CUT)
    folder = fetch_model("owner/large", progress=lambda *now: seen.append(now))
    assert (folder / "model.safetensors").read_bytes() == weights
    assert [request.headers["Range"] for request in hub.asked("GET", "safetensors")] == [None, "bytes=10000-"]
    assert seen == sorted(seen) and (10_000, 20_000) in seen and seen[-1] == (20_000, 20_000)


def test_a_failed_download_is_not_used_even_offline(hub, monkeypatch):
    hub.fail("GET .*safetensors", 400)
    with pytest.raises(TrainerError, match="400"):
        fetch_model("owner/sharded")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TrainerError, match="HF_HUB_OFFLINE"):
        fetch_model("owner/sharded")


def test_shards_are_fetched_concurrently(hub):
    shards = {f"{n}.safetensors": str(n) for n in range(4)}
    weight_map = json.dumps({"weight_map": {name: name for name in shards}})
    hub.commit("owner/large", {"config.json": LLAMA, "model.safetensors.index.json": weight_map} | shards)
    together = threading.Barrier(4, timeout=60)
    hub.fail(r"GET .*\d\.safetensors", together.wait, times=4)
    assert {*names(fetch_model("owner/large", concurrency=4))} > {*shards} and not together.broken


def test_a_model_that_cannot_be_trained_is_refused_before_its_weights_are_fetched(hub):
    config = json.dumps({"model_type": "llama", "quantization_config": {"bits": 4}})
    hub.commit("owner/quantized", {"config.json": config, "model.safetensors": "w"})
    with pytest.raises(TrainerError, match="quantized"):
        fetch_model("owner/quantized")
    assert not hub.asked("GET", "safetensors")


def test_a_mirrors_bare_404_means_absent_and_no_other_status_does(hub):
    hub.fail("HEAD .*absent.json", 404)
    assert fetch_side_file("owner/whole", None, "absent.json") is None
    hub.fail("HEAD .*absent.json", 400)
    with pytest.raises(TrainerError, match="network"):
        fetch_side_file("owner/whole", None, "absent.json")


def test_a_side_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(hub_download, "MAX_SIDE_FILE_BYTES", 1)
    with pytest.raises(TrainerError, match=r"config\.json.*MiB"):
        fetch_config("owner/whole")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors.index.json"])
def test_a_side_file_past_the_limit_is_not_downloaded(hub, monkeypatch, name):
    monkeypatch.setattr(hub_download, "MAX_SIDE_FILE_BYTES", 100)
    hub.commit("owner/large", REPOS["whole"] | {name: "x" * 101})
    with pytest.raises(TrainerError, match=f"{name}.*MiB"):
        fetch_model("owner/large")
    assert not (fetch_config("owner/large").parent / name).exists()


def test_a_tokenizer_that_cannot_be_listed_is_not_treated_as_absent(hub, monkeypatch):
    commit = hub.repository("owner/whole").head
    hub.fail("GET .*/tree/", 400)
    with pytest.raises(TrainerError, match="network"):
        fetch_model("owner/whole", commit)
    hf_hub_download("owner/whole", "model.safetensors", revision=commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert names(fetch_model("owner/whole", commit)) == ["config.json", "model.safetensors"]


def test_a_check_fetches_no_weights(hub):
    check_model("owner/sharded")
    assert not hub.asked("GET", "safetensors$")


def test_offline_only_the_cache_is_used(monkeypatch):
    folder = fetch_model("owner/sharded", None)
    assert fetch_side_file("owner/sharded", None, "absent.json") is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model("owner/sharded", None) == folder
    assert fetch_config("owner/sharded", None).parent == folder
    assert fetch_side_file("owner/sharded", None, "absent.json") is None
    with pytest.raises(TrainerError, match="HF_HUB_OFFLINE"):
        fetch_model("owner/whole", None)


@pytest.mark.parametrize(
    ("fetch", "repo", "revision", "message"),
    [
        (fetch_config, "owner/absent", None, "name.*HF_TOKEN"),
        (fetch_model, "owner/absent", None, "name.*HF_TOKEN"),
        (fetch_config, "owner/gated", None, "terms.*HF_TOKEN"),
        (fetch_model, "owner/gated", None, "terms.*HF_TOKEN"),
        (fetch_model, "owner/whole", "v9", "'v9'.*revision"),
        (fetch_config, "owner/whole", "../../../outside", "/outside.*commit"),
        (fetch_model, "owner/whole", "/outside", "/outside.*commit"),
        (fetch_config, "/a/folder\n", None, "owner/name"),
        (fetch_config, "owner/bare", None, r"config\.json"),
        (fetch_model, "owner/pickled", None, r"model\.safetensors"),
        (check_model, "owner/pickled", None, r"model\.safetensors"),
        (fetch_model, "owner/hostile", None, r"modeling\.py"),
    ],
)
def test_errors_name_what_is_wrong(fetch, repo, revision, message):
    with pytest.raises(TrainerError, match=message) as raised:
        fetch(repo, revision)
    assert str(raised.value).isprintable()
