"""Every data location that a run can name, against upstream's vectors."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from solders.keypair import Keypair

from chain_client.errors import UserError
from chain_client.node.access_policy import AccessPolicy
from chain_client.node.training.dataset import open_samples, require_data
from chain_client.protocol import model
from chain_client.protocol.model import TokenSize
from chain_client.runfile.reader import read_run_file
from tests import conformance
from tests.protocol import states
from tests.standins.server import Reply
from tests.web import site as site
from trainer.data import ENDLESS, LocalTokens
from trainer.errors import TrainerError

INDEX = conformance.load("training/data_index.json")
SIZES = {2: TokenSize.TwoBytes, 4: TokenSize.FourBytes}
LOCAL, PUBLIC = AccessPolicy(local_chain=True), AccessPolicy(local_chain=False)
WEB_KINDS = ["numbered", "bucket", "mix"]


def opened(location, seq_len, vocab=1 << 30, policy=LOCAL):
    llm = replace(states.LLM, data_location=location, max_seq_len=seq_len)
    return open_samples(llm, vocab, policy, Keypair())


def shuffle(seed):
    return {"Seeded": list(seed)} if seed else "DontShuffle"


def publish(kind, files, site, folder, width=2, seed=None):
    """The location of these files, as one kind of provider."""
    order = model.Seeded(seed) if seed else model.DontShuffle()
    for number, content in enumerate(files):
        url = site.add(f"set/{number:03}.ds", content)
        (folder / f"{number:03}.ds").write_bytes(content)
    numbered = model.NumberedFiles(site.url + "/set/{}.ds", 0, 3, len(files))
    source = {"location": {"NumberedFiles": vars(numbered)}, "token_size_in_bytes": SIZES[width]}
    mix = {"shuffle": "DontShuffle", "providers": [source | {"shuffle": shuffle(seed)}]}
    return {
        "local": model.LocalData(str(folder)),
        "single": model.HttpData(model.SingleUrl(url), SIZES[width], order),
        "numbered": model.HttpData(numbered, SIZES[width], order),
        "bucket": model.HttpData(model.GcpFiles("bucket", "set/"), SIZES[width], order),
        "mix": model.WeightedHttpData(site.add("mix.json", json.dumps(mix).encode())),
    }[kind]


def summary(row):
    digest = hashlib.sha256(row.astype("<i4")).hexdigest()
    return {"first_16": row[:16].tolist(), "length": len(row), "sha256_of_i32le": digest}


def upstream(name):
    (case,) = (
        one
        for one in conformance.load("upstream-files/data/expected.json")["files"]
        if one["file"].startswith(name)
    )
    return case, conformance.path(f"upstream-files/data/{case['file']}")


@pytest.mark.parametrize("name", ["fineweb", "dolma"])
@pytest.mark.parametrize("kind", ["local", "single", *WEB_KINDS])
def test_upstreams_token_files(name, kind, site, tmp_path):
    case, file = upstream(name)
    location = publish(
        kind,
        [file.read_bytes()],
        site,
        tmp_path,
        seed=bytes.fromhex(conformance.load("upstream-files/data/expected.json")["shuffle_seed"]),
    )
    data = opened(location, case["seq_len"], vocab=32_000)
    assert len(data) == case["num_samples"]
    assert [{"input_ids": summary(row)} for row in data.read(0, 1).input_ids] == case["samples"]


def test_upstreams_parquet_file():
    case, file = upstream("hermes3")
    location = model.PreprocessedData(str(file.parent))
    batch = opened(location, case["seq_len"]).read(0, 1)
    columns = zip(batch.input_ids, batch.labels, batch.position_ids, batch.sequence_lengths, strict=True)
    assert case["samples"] == [
        {"inputs": summary(a), "labels": summary(b), "position_ids": summary(c), "sequence_lengths": list(d)}
        for a, b, c, d in columns
    ]
    with pytest.raises(UserError, match="--allow-path"):
        opened(location, case["seq_len"], policy=PUBLIC)


@pytest.mark.parametrize("case", INDEX["offsets"])
@pytest.mark.parametrize("kind", ["local", *WEB_KINDS])
def test_offsets(case, kind, site, tmp_path):
    width, length = case["token_bytes"], case["seq_len"]
    # Each token tells its file and place.
    tokens = [np.arange(size, dtype=f"<u{width}") + 20_000 * n for n, size in enumerate(case["file_sizes"])]
    files = [row.tobytes()[: len(row)] for row in tokens]
    data = opened(publish(kind, files, site, tmp_path, width), length, vocab=1 << 8 * width)
    expected = [
        tokens[n][offset // width :][:length] for n, offset in case["local" if kind == "local" else "http"]
    ]
    assert np.array_equal(data.read(0, len(data) - 1).input_ids, expected)


@pytest.mark.parametrize("case", INDEX["shuffle"], ids=lambda case: f"{case['seed'][:2]}-{case['n']}")
@pytest.mark.parametrize("kind", ["local", "single", *WEB_KINDS])
def test_shuffles(case, kind, site, tmp_path):
    seed, content = bytes.fromhex(case["seed"]), np.arange(case["n"] + 1, dtype="<u4").repeat(2).tobytes()
    location = publish(kind, [content], site, tmp_path, 4, seed)
    # On chain a folder has no seed. A data server's has.
    data = LocalTokens(tmp_path, 2, 1 << 30, seed=seed) if kind == "local" else opened(location, 2)
    expected = case.get("order") or case["first_16"]
    assert len(data) == case["n"]
    assert data.read(0, len(expected) - 1).input_ids[:, 0].tolist() == expected


@pytest.mark.parametrize("case", INDEX["weighted"])
def test_weighted_mixes(case, site):
    def source(number, size):
        content = np.array([[number, sample] for sample in range(size + 1)], "<u2").tobytes()
        location = {"SingleUrl": site.add(f"{number}.ds", content)}
        return {"location": location, "token_size_in_bytes": "TwoBytes", "shuffle": "DontShuffle"}

    providers = [source(number, size) for number, size in enumerate(case["sizes"])]
    if case["weights"] != case["sizes"]:
        providers = list(zip(providers, case["weights"], strict=True))
    mix = {"shuffle": shuffle(bytes.fromhex(case["seed"] or "")), "providers": providers}
    data = opened(model.WeightedHttpData(site.add("mix.json", json.dumps(mix).encode())), 2)
    assert data.read(0, len(data) - 1).input_ids.tolist() == case["source_and_sample"]
    with pytest.raises(TrainerError, match=f"holds {len(data)}: add data"):
        data.read(len(data), len(data))


@pytest.mark.parametrize("case", INDEX["numbered_urls"])
def test_numbered_urls(case, site):
    def here(url):
        return url.replace("https://data.example", site.url)

    for number, url in enumerate(case["urls"]):
        assert site.add(url.rpartition("/")[2], np.full(4, number, "<u2")) == here(url)
    files = model.NumberedFiles(
        here(case["template"]), *map(case.get, ("start_index", "n_left_pad_zeros", "num_files"))
    )
    data = opened(model.HttpData(files, TokenSize.TwoBytes, model.DontShuffle()), 2)
    assert data.read(0, len(data) - 1).input_ids[:, 0].tolist() == list(range(case["num_files"]))


def test_upstreams_largest_run_reads_its_last_step_from_trillions_of_tokens(site):
    run = read_run_file(conformance.path("upstream-files/run-configs/solana-test/config.toml"))
    size, sample_bytes = 20_000_000_000, 4096
    names = [f"fineweb-edu-tokenized-llama2/{n:03}.ds{end}" for n in range(200) for end in ("", ".index")]
    listing = {
        "items": [{"name": name, "size": str(size), "mediaLink": f"{site.url}/{name}"} for name in names]
    }

    def answer(request, _):
        if not (span := request.span):
            assert request.path == "storage/v1/b/nous-pretraining-public-us/o"
            return Reply(200, json.dumps(listing).encode())
        return Reply(206, bytes(len(span)), {"Content-Range": f"bytes {span[0]}-{span[-1]}/{size}"})

    site.meddle = answer
    data = open_samples(run.model.LLM, 32_000, LOCAL, Keypair())
    assert len(data) == 200 * (size // sample_bytes)
    first = (run.config.total_steps - 2) * 2048
    site.requests.clear()
    assert len(data.read(first, first + 2047)) == 2048
    file, sample = divmod(first, size // sample_bytes)
    assert {request.path for request in site.requests} == {names[2 * file]}
    assert sorted(site.served(sample_bytes)) == [(sample + n) * sample_bytes for n in range(2048)]


def test_dummy_data_is_zeros_without_end():
    data = opened(model.DummyData(), 5)
    assert len(data) == ENDLESS
    assert data.read(10**12, 10**12 + 1).input_ids.tolist() == [[0] * 5] * 2
    with pytest.raises(TrainerError, match="too many to read at once"):
        opened(model.DummyData(), 2**32 - 1).read(0, 0)


@pytest.mark.parametrize("kind", ["single", *WEB_KINDS, "server"])
def test_a_public_run_reaches_this_machine_only_by_leave(kind, site, tmp_path):
    is_server = kind == "server"
    location = (
        model.ServerData(f"127.0.0.1:{site.port}")
        if is_server
        else publish(kind, [bytes(99)], site, tmp_path)
    )
    llm = replace(states.LLM, data_location=location)
    with pytest.raises(TrainerError, match=r"pass --allow-host 127\.0\.0\.1"):
        require_data(llm, PUBLIC, Keypair())
    assert site.connections == 0
    if not is_server:
        require_data(llm, replace(PUBLIC, allowed_hosts=("127.0.0.1",)), Keypair())
