import hashlib
from itertools import islice

import pytest

from tests import conformance
from trainer.data.index import FileIndex, numbered_urls, weighted_mix
from trainer.data.shuffle import chacha8_words, sample_order
from trainer.errors import TrainerError

VECTORS = conformance.load("training/data_index.json")


def test_chacha8_words():
    case = VECTORS["chacha8_words"]
    assert list(islice(chacha8_words(bytes.fromhex(case["seed"])), len(case["words"]))) == case["words"]


@pytest.mark.parametrize("case", VECTORS["shuffle"], ids=lambda case: f"{case['seed'][:2]}-{case['n']}")
def test_shuffle(case):
    order = sample_order(case["n"], bytes.fromhex(case["seed"]))
    if "order" in case:
        assert order.tolist() == case["order"]
    else:
        assert order[:16].tolist() == case["first_16"]
        assert hashlib.sha256(order.astype("<u4")).hexdigest() == case["sha256_of_u32le"]


@pytest.mark.parametrize("case", VECTORS["weighted"])
def test_weighted_mix(case):
    seed = case["seed"] and bytes.fromhex(case["seed"])
    assert weighted_mix(case["weights"], case["sizes"], seed).tolist() == case["source_and_sample"]


@pytest.mark.parametrize("case", VECTORS["offsets"])
@pytest.mark.parametrize("provider", ["local", "http"])
def test_offsets(case, provider):
    width = case["token_bytes"]
    index = FileIndex(case["file_sizes"], case["seq_len"] * width, margin=width if provider == "http" else 0)
    assert [list(index.locate(sample)) for sample in range(len(index))] == case[provider]


@pytest.mark.parametrize("case", VECTORS["numbered_urls"])
def test_numbered_urls(case):
    urls = numbered_urls(case["template"], case["start_index"], case["num_files"], case["n_left_pad_zeros"])
    assert urls == case["urls"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: numbered_urls("{}/{}.ds", 0, 1, 0),
        lambda: weighted_mix([0, 0], [1, 1]),
        lambda: weighted_mix([2, -1], [1, 1]),
        lambda: weighted_mix([float("nan")], [1]),
        lambda: sample_order(2**32, bytes(32)),
    ],
)
def test_refusals(call):
    with pytest.raises(TrainerError):
        call()
