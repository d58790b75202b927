"""The real hub client against a stand-in server on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from trainer.errors import TrainerError
from trainer.models.source import fetch_config, fetch_model

COMMIT = "c0" * 20
UNWANTED = dict.fromkeys(
    ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], "x"
)


def index(name):
    return {"config.json": "{}", "model.safetensors.index.json": json.dumps({"weight_map": {"w": name}})}


REPOS = {
    "whole": {"config.json": "{}", "model.safetensors": "w", "tokenizer.json": "t"} | UNWANTED,
    "sharded": index("part[1].safetensors") | {"part[1].safetensors": "w"} | UNWANTED,
    "hostile": index("modeling.py") | UNWANTED,
    "pickled": {"config.json": "{}"} | UNWANTED,
    "bare": UNWANTED,
    "tuned": {"config.json": "{}", "model.safetensors": "w", "parallelism_data.json": "{}"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if path.count("/") < 2 or not path.startswith("/owner/"):
            return self.reply(404)
        repo, action, revision, name, *_ = [*path.split("/", 5)[2:], "", "", ""]
        if repo == "gated":
            return self.reply(403, error="GatedRepo")
        if repo not in REPOS:
            return self.reply(404, error="RepoNotFound")
        if revision not in ("", "main", COMMIT):
            return self.reply(404, error="RevisionNotFound")
        files = REPOS[repo]
        if action == "resolve":
            return self.reply(200, files[name]) if name in files else self.reply(404, error="EntryNotFound")
        if action == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(text), "oid": oid(text)}
                for key, text in files.items()
            ]
            return self.reply(200, json.dumps(tree))
        siblings = [{"rfilename": key} for key in files]
        return self.reply(200, json.dumps({"id": f"owner/{repo}", "sha": COMMIT, "siblings": siblings}))

    do_HEAD = do_GET

    def reply(self, status, text="", error=None):
        self.send_response(status)
        headers = {"Content-Length": len(text), "ETag": f'"{oid(text)}"', "X-Repo-Commit": COMMIT}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def oid(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield
        server.shutdown()


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def test_only_what_training_needs_is_fetched(capfd):
    assert names(fetch_config("owner/whole", None).parent) == ["config.json"]
    assert names(fetch_model("owner/whole", COMMIT)) == ["config.json", "model.safetensors", "tokenizer.json"]
    sharded = ["config.json", "model.safetensors.index.json", "part[1].safetensors"]
    assert names(fetch_model("owner/sharded", None)) == sharded
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("fetch", [lambda repo: fetch_config(repo).parent, fetch_model])
def test_the_planners_table_comes_along(fetch):
    assert "parallelism_data.json" in names(fetch("owner/tuned"))


def test_offline_only_the_cache_serves(monkeypatch):
    folder = fetch_model("owner/sharded", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model("owner/sharded", None) == folder
    assert fetch_config("owner/sharded", None).parent == folder
    with pytest.raises(TrainerError, match="cannot be reached and it is not cached"):
        fetch_model("owner/whole", None)


@pytest.mark.parametrize(
    ("fetch", "repo", "revision", "message"),
    [
        (fetch_config, "owner/absent", None, "no such model"),
        (fetch_model, "owner/absent", None, "no such model"),
        (fetch_config, "owner/gated", None, "it is gated"),
        (fetch_model, "owner/gated", None, "it is gated"),
        (fetch_model, "owner/whole", "v9", "no such revision"),
        (fetch_config, "owner/whole", "../../../outside", "not a branch, tag or commit"),
        (fetch_model, "owner/whole", "/outside", "not a branch, tag or commit"),
        (fetch_config, "/a/folder\n", None, "looks like owner/model"),
        (fetch_config, "owner/bare", None, r"has no config\.json"),
        (fetch_model, "owner/pickled", None, "only safetensors"),
        (fetch_model, "owner/hostile", None, "not a safetensors file"),
    ],
)
def test_refusals(fetch, repo, revision, message):
    with pytest.raises(TrainerError, match=message) as raised:
        fetch(repo, revision)
    assert str(raised.value).isprintable()
