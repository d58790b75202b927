"""The fuzz targets as seeded property tests, which need no fuzzer."""

import importlib
import random
import tracemalloc
from types import SimpleNamespace

import pytest

from tests.fuzz.limits import MAX_ALLOCATION, TARGETS, run_within_limits


@pytest.fixture
def tracing():
    yield tracemalloc.start
    tracemalloc.stop()


def damaged(seed, source):
    data = bytearray(seed)
    for _ in range(source.randint(1, 3)):
        at, noise = source.randint(1, len(data)), source.choice([source.randbytes(4), b"\xff" * 4])
        size = source.randint(1, 4)
        data[at : at + source.choice([size, size, 0, len(data)])] = noise[:size]
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_accepted_or_refused_within_the_limits(name, tracing):
    target, source, by_decoder = importlib.import_module(f"tests.fuzz.{name}"), random.Random(0), {}
    for seed in target.seeds():
        by_decoder.setdefault(seed[0], []).append(seed)
    sound = {choice for choice, seeds in by_decoder.items() if target.decode(choice, seeds[0][1:])}
    assert len(sound) >= len(by_decoder) - (name == "accounts")  # the raw coordinator seed is cut short
    tracing()
    inputs = [damaged(source.choice(seeds), source) for seeds in by_decoder.values() for _ in range(60)]
    assert {run_within_limits(target, data) for data in inputs} == {True, False}


def test_a_large_allocation_is_caught(tracing):
    tracing()
    with pytest.raises(AssertionError, match="of memory"):
        run_within_limits(SimpleNamespace(decode=lambda *_: bytearray(2 * MAX_ALLOCATION)), b"\0")
