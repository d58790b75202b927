import hashlib
from itertools import accumulate

import numpy as np
import pytest

from tests import conformance
from trainer.data.index import FileIndex, MixIndex
from trainer.data.locations import numbered_urls
from trainer.data.shuffle import MAX_SHUFFLED, ChaCha8, mix_order, sample_order
from trainer.errors import TrainerError

VECTORS = conformance.load("training/data_index.json")


def test_chacha8_words():
    case = VECTORS["chacha8_words"]
    assert ChaCha8(bytes.fromhex(case["seed"])).peek(len(case["words"])).tolist() == case["words"]


@pytest.mark.parametrize("case", VECTORS["shuffle"], ids=lambda case: f"{case['seed'][:2]}-{case['n']}")
def test_shuffle(case):
    order = sample_order(case["n"], bytes.fromhex(case["seed"]))
    if "order" in case:
        assert order.tolist() == case["order"]
    else:
        assert order[:16].tolist() == case["first_16"]
        assert hashlib.sha256(order.astype("<u4")).hexdigest() == case["sha256_of_u32le"]


@pytest.mark.parametrize("case", VECTORS["weighted"])
def test_a_mix_matches_the_vectors(case):
    seed = case["seed"] and bytes.fromhex(case["seed"])
    assert entries(MixIndex(case["weights"], case["sizes"], seed)) == case["source_and_sample"]


def entries(mix):
    return [list(mix.locate(sample)) for sample in range(len(mix))]


@pytest.mark.parametrize(
    ("weights", "sizes"),
    [
        ([0.7, 0.3], [20_000, 9]),
        ([1, 1, 1], [8000, 8000, 8000]),
        ([0, 5, 5, 1e-4], [3, 15_000, 15_000, 3]),
        ([0.5, 0.2, 0.3], [13_000, 0, 5]),
        ([0, 1], [9000, 0]),
        ([7**-n for n in range(8)], [3000] * 8),
    ],
)
def test_the_vectorized_mix_equals_the_sequential_one(weights, sizes):
    *_, total = accumulate(weights)
    drawn, expected = {source: 0 for source, size in enumerate(sizes) if size}, []
    for i in range(sum(sizes)):
        source = max(drawn, key=lambda source: weights[source] / total * max(i, 1) - drawn[source])
        expected.append([source, drawn[source] % sizes[source]])
        drawn[source] += 1
    assert entries(MixIndex(weights, sizes)) == expected


def below(bound, words):
    high, low = divmod(next(words) * bound, 2**32)
    return high + (low > 2**32 - bound and low + next(words) * bound // 2**32 >= 2**32)


def test_vectorized_draws_equal_sequential_ones():
    bounds = [*range(1, 3000), *range(MAX_SHUFFLED - 3000, MAX_SHUFFLED), *range(2**32 - 3000, 2**32)]
    words, stream = iter(ChaCha8(bytes(32)).peek(20_000).tolist()), ChaCha8(bytes(32))
    drawn = np.concatenate([stream.below(part) for part in np.array_split(np.array(bounds, np.uint32), 7)])
    assert drawn.tolist() == [below(bound, words) for bound in bounds]


def test_vectorized_swaps_equal_sequential_ones():
    order, words = list(range(150_000)), iter(ChaCha8(bytes(32)).peek(160_000).tolist())
    for i in range(len(order) - 1, 0, -1):
        j = below(i + 1, words)
        order[i], order[j] = order[j], order[i]
    assert mix_order(len(order), bytes(32)).tolist() == order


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
        lambda: MixIndex([0, 0], [1, 1]),
        lambda: MixIndex([2, -1], [1, 1]),
        lambda: MixIndex([float("nan")], [1]),
        lambda: MixIndex([1, 1], [MAX_SHUFFLED, 1]),
        lambda: sample_order(MAX_SHUFFLED + 1, bytes(32)),
    ],
)
def test_invalid_arguments_are_refused(call):
    with pytest.raises(TrainerError):
        call()
