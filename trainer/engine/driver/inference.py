"""Forward passes on the workers, with no gradient."""

import asyncio
from collections.abc import Sequence

import numpy as np

from trainer.engine.commands import Predict, Prediction
from trainer.engine.driver.pool import WorkerPool
from trainer.engine.errors import OutOfMemory


async def predict(
    pool: WorkerPool, sequences: Sequence[Sequence[int]], stop: asyncio.Event
) -> list[Prediction]:
    """A padded prediction for each. The micro batch is training's, or smaller if memory runs out."""
    predictions: list[Prediction] = []
    micro_batch, ranks = pool.layout.micro_batch, pool.layout.data_ranks
    while len(predictions) < len(sequences):
        some = sequences[len(predictions) : len(predictions) + micro_batch * ranks]
        # The model is causal, so padding on the right changes nothing before it.
        width = max(map(len, some))
        tokens = np.array([np.pad(one, (0, width - len(one))) for one in some], np.int32)
        try:
            replies = await pool.call_data_ranks(
                [Predict(part) for part in np.array_split(tokens, ranks)], stop
            )
        except OutOfMemory:
            await pool.init_groups()  # now, rather than during the next round
            if not (micro_batch := pool.samples_per_rank(len(some)) // 2):
                raise
            continue
        for reply in replies[:: pool.layout.tensor]:
            predictions += map(Prediction, reply.log_probs, reply.likeliest)
    return predictions
