import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from chain_client.protocol.bloom import Bloom, holders, random_keys
from chain_client.protocol.committee import quorum
from chain_client.runfile.advice import advice, stall_risk
from tests.chain.support import SAMPLE


def warnings(batch, witnesses):
    config = replace(SAMPLE.config, global_batch_size_end=batch, witness_nodes=witnesses)
    return list(advice(config, SAMPLE.model.LLM, Path()))


@pytest.mark.parametrize(("clients", "witnesses"), [(128, 1), (256, 1), (256, 4)])
def test_the_stall_risk_is_that_of_real_filters(clients, witnesses):
    source, stalls = random.Random(0), []
    for _ in range(10):
        present = [source.randbytes(32) for _ in range(clients - 1)]
        filters = [Bloom.of(present, random_keys(source)) for _ in range(witnesses)]
        masks = holders(filters, [source.randbytes(32) for _ in range(1000)])
        stalls += [mask.bit_count() >= quorum(witnesses, witnesses) for mask in masks]
    assert stall_risk(clients, witnesses) == pytest.approx(sum(stalls) / len(stalls), rel=0.25)


@pytest.mark.parametrize(("batch", "witnesses"), [(64, 1), (128, 2), (2048, 0), (2048, 32)])
def test_enough_witnesses_get_no_warning(batch, witnesses):
    assert warnings(batch, witnesses) == []


@pytest.mark.parametrize(("batch", "witnesses"), [(80, 1), (128, 1), (128, 4), (256, 8), (2048, 1)])
def test_too_few_witnesses_get_a_number_that_is_enough(batch, witnesses):
    (warning,) = warnings(batch, witnesses)
    enough = int(re.findall(r"\d+", warning.message)[-1])
    assert warning.key == "config.witness_nodes"
    assert [n for n in range(enough - 1, 33) if warnings(batch, n)] == [enough - 1]
