"""The real client, except that it publishes noise. It is slow too, which leaves the others time to audit."""

import asyncio
import runpy
from dataclasses import replace

import numpy as np

from chain_client.node.training.trainer import LocalTrainer
from trainer.distro.payload import TensorResult

honest_train = LocalTrainer.train


async def train(trainer, duty):
    trained = await honest_train(trainer, duty)
    random, results = np.random.default_rng(duty.step), {}
    for name, chunking in trainer.schema.chunkings.items():
        indices = random.random((chunking.count, chunking.size)).argsort()[:, : chunking.kept]
        results[name] = TensorResult(indices, random.normal(size=indices.shape))
    await asyncio.sleep(3 * trained.seconds)
    return replace(trained, payload=trainer.schema.write(results, step=duty.step, batch=duty.batch))


if __name__ == "__main__":
    LocalTrainer.train = train
    runpy.run_module("chain_client", run_name="__main__")
