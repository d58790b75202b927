import math
from dataclasses import replace

import pytest

from chain_client.protocol import model, supported
from tests.protocol.states import CONFIG, LLM
from trainer.distro.settings import MAX_CHUNK


def keys(config=CONFIG, **llm):
    return [key.rpartition(".")[2] for key, _ in supported.unsupported_settings(config, replace(LLM, **llm))]


def test_the_chunk_limit_is_the_optimizers():
    assert supported.MAX_CHUNK == MAX_CHUNK
    assert keys(optimizer=replace(LLM.optimizer, compression_chunk=MAX_CHUNK)) == []


def test_verifiers_are_declined():
    assert keys(replace(CONFIG, verification_percent=1)) == ["verification_percent"]


@pytest.mark.parametrize(
    ("llm", "key"),
    [
        ({"max_seq_len": 1}, "max_seq_len"),
        ({"checkpoint": model.DummyCheckpoint("a/b")}, "checkpoint"),
        ({"optimizer": model.AdamWOptimizer((0.9, 0.95), 0.1, 1e-8, None)}, "optimizer"),
        ({"optimizer": replace(LLM.optimizer, compression_chunk=MAX_CHUNK + 1)}, "compression_chunk"),
        ({"optimizer": replace(LLM.optimizer, weight_decay=-1.0)}, "weight_decay"),
        ({"lr_schedule": model.ConstantLR(math.inf, 0.0, 0)}, "base_lr"),
        ({"lr_schedule": model.CosineLR(0.1, 0.0, 0.0, 10, 10)}, "total_steps"),
        ({"lr_schedule": model.WarmupStableDecayLR(0.1, 0.0, 0.2, 0.0, 1, 1, 1, 1)}, "cosine_decay_final_lr"),
    ],
)
def test_each_objection_names_its_key(llm, key):
    assert keys(**llm) == [key]
