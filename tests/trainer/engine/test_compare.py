"""The audit's use of the engine. The same two workers serve every case."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio

from tests.tiny import random_batch, write_llama
from tests.trainer.engine import reference
from tests.trainer.engine.reference import SEQ_LEN, saved, train
from trainer.distro.audit_score import count_votes, support
from trainer.distro.payload import PayloadSchema
from trainer.distro.settings import DistroSettings
from trainer.engine import Engine
from trainer.errors import TrainerError
from trainer.layout import Layout

pytestmark = pytest.mark.asyncio(loop_scope="module")

SETTINGS = DistroSettings(chunk=16, top_k=8)
BATCHES = random_batch(5, SEQ_LEN, seed=1), random_batch(4, SEQ_LEN, seed=2)
DEVICES = ("cpu", "cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(llama):
    async with Engine(Layout(DEVICES, replicas=2), SETTINGS, 1.0, SEQ_LEN, threads=1) as engine:
        await engine.load(llama)
        yield engine


async def result_of(engine, batch):
    await engine.reset_momentum()
    return (await train(engine, batch)).payload


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 2},
        {"tensor": 2},
        {"shards": 2},
        {"shards": 2, "activation_checkpointing": True, "host_state": True, "host_gradients": True},
    ],
    ids="-".join,
)
async def test_the_votes_are_those_of_plain_transformers(engine, llama, options):
    await engine.set_layout(Layout(DEVICES, micro_batch=2, **options))
    payloads = [await result_of(engine, batch) for batch in BATCHES]
    votes = await engine.compare(BATCHES, payloads)

    model, schema, supports = reference.load(llama), PayloadSchema(engine.shapes, SETTINGS), []
    read = list(map(schema.read, payloads))
    for batch in BATCHES:
        reference.backward(model, batch)
        supports.append(
            [
                support(tensor.grad, [payload.result(name) for payload in read], schema.chunkings[name])
                for name, tensor in model.named_parameters()
            ]
        )
    np.testing.assert_allclose(votes, count_votes(zip(*supports, strict=True)), atol=2)
    assert votes[0][0] > 5 * votes[0][1] and votes[1][1] > 5 * votes[1][0]


async def test_nothing_changes_whether_it_ends_fails_or_is_given_up(engine, tmp_path):
    async def next_result():
        return (await train(engine, BATCHES[1], lookahead_lr=0.01, follows_last_result=True)).payload

    payload = await result_of(engine, BATCHES[0])
    wanted = await saved(engine, tmp_path / "before"), await next_result()

    await result_of(engine, BATCHES[0])
    assert await engine.compare(BATCHES, [payload])
    with pytest.raises(TrainerError, match="does not fit"):
        await engine.compare(BATCHES, [payload[:-1]])
    endless = asyncio.create_task(engine.compare((BATCHES[0], random_batch(40_000, SEQ_LEN)), [payload]))
    await reference.until_busy(reference.workers())
    endless.cancel()
    async with asyncio.timeout(60):
        assert (await saved(engine, tmp_path / "after"), await next_result()) == wanted
