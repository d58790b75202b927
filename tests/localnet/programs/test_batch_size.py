"""The program has no floats, yet must round the batch-size ramp exactly as clients do in doubles."""

import math
import random

import pytest

from tests import conformance
from tests.localnet.programs.runs import STATES, config

LARGEST = 2**64 - 2**16  # leaves room to add a batch


@pytest.fixture
def on_chain(chain, run):
    """Ends an epoch whose last round began at `tokens`, and sees how far the data index moves."""
    chain.do(run.init_coordinator())

    def batch_size(start, end, warmup_tokens, tokens):
        sequence_length = 2 - tokens % 2
        data_index = tokens // sequence_length
        run.overwrite(
            state=STATES.index("Cooldown"),
            epoch=0,
            config=config(batch_size_start=start, batch_size_end=end, warmup_tokens=warmup_tokens),
            max_seq_len=sequence_length,
            first_round_data_index=data_index,
        )
        run.advance()
        return run["epoch_start_data_index"] - data_index

    return batch_size


def in_doubles(start, end, warmup_tokens, tokens):
    if tokens >= warmup_tokens:
        return end
    return math.floor(start + (end - start) * (float(tokens) / float(warmup_tokens)) + 0.5)


def random_case(rng):
    """Of any magnitude. Most are at or beside a half, where the roundings decide."""
    start, end = sorted(rng.randint(1, 2 ** rng.randint(1, 16) - 1) for _ in range(2))
    span = max(end - start, 1)
    warmup_tokens = rng.randint(1, min(2 ** rng.randint(1, 64), LARGEST))
    if rng.random() < 0.2:
        return start, end, warmup_tokens, rng.randint(0, warmup_tokens) >> rng.randrange(64)
    if rng.random() < 0.5:
        warmup_tokens = max(warmup_tokens // (2 * span), 1) * 2 * span
    half = (2 * rng.randrange(span) + 1) * warmup_tokens // (2 * span)
    nudge = rng.choice([0, 0, -1, 1]) << rng.randrange(max(half.bit_length() - 50, 1))
    return start, end, warmup_tokens, max(half + nudge, 0)


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ((1, 24, 46, 13), 7),  # exactly 7.5, but just under it in doubles
        ((1, 2, 2, 1), 2),
        ((4, 8, 0, 0), 8),
        ((4, 8, 100, 0), 4),
        ((5, 5, 100, 50), 5),
        ((1, 65535, LARGEST, 1), 1),
        ((1, 65535, LARGEST, LARGEST - 1), 65535),
    ],
)
def test_edges(on_chain, case, size):
    assert on_chain(*case) == size


def test_agrees_with_doubles(on_chain):
    rng = random.Random(0)
    for case in (random_case(rng) for _ in range(1500)):
        assert on_chain(*case) == in_doubles(*case), case


def test_agrees_with_psyche(on_chain):
    for case in conformance.load("coordinator/assignment.json")["ramp"]:
        size = on_chain(case["start"], case["end"], case["warmup_tokens"], case["tokens"])
        assert size == case["batch_size"], case
