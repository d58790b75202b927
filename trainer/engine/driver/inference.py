"""Having the workers read sequences, with no gradient."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.engine.driver.crew import Crew
from trainer.engine.errors import OutOfMemory
from trainer.engine.messages import Message


@dataclass(frozen=True)
class Score:
    log_prob: float  # summed over the scored tokens
    is_greedy: bool  # each of them was the likeliest


@dataclass(frozen=True)
class Reading:
    """What a model made of a sequence. Entry t is about the token after t."""

    tokens: NDArray[np.int32]
    log_probs: NDArray[np.float32]  # of the token that does follow
    likeliest: NDArray[np.int32]

    def score(self, start: int) -> Score:
        return Score(
            math.fsum(self.log_probs[start - 1 : -1]),
            np.array_equal(self.likeliest[start - 1 : -1], self.tokens[start:]),
        )


async def read(crew: Crew, sequences: Sequence[Sequence[int]], stop: asyncio.Event) -> list[Reading] | None:
    """None if stopped. A pass takes no more samples than one of training, and fewer if memory runs out."""
    readings: list[Reading] = []
    micro_batch = crew.layout.micro_batch
    while len(readings) < len(sequences):
        if stop.is_set():
            return None
        await crew.arrange()
        some = sequences[len(readings) : len(readings) + micro_batch * crew.layout.data_ranks]
        try:
            readings += await _read_at_once(crew, some, stop)
        except OutOfMemory:
            await crew.arrange()  # now, rather than in the next round's time
            if not (micro_batch := crew.share(len(some)) // 2):
                raise
    return readings


async def _read_at_once(crew: Crew, sequences: Sequence[Sequence[int]], stop: asyncio.Event) -> list[Reading]:
    # The model is causal, so padding on the right changes nothing before it.
    tokens = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    shares = np.array_split(tokens, crew.layout.data_ranks)
    commands = [Message("predict", {"shape": share.shape}, [share.tobytes()]) for share in shares]
    replies = await crew.call_data_ranks(commands, stop)
    if replies is None:
        return []
    log_probs, likeliest = (
        b"".join(blobs)
        for blobs in zip(*(reply.blobs for reply in replies[:: crew.layout.tensor]), strict=True)
    )
    found = np.frombuffer(log_probs, np.float32).reshape(tokens.shape)
    best = np.frombuffer(likeliest, np.int32).reshape(tokens.shape)
    spans = [(row, slice(len(sequence))) for row, sequence in enumerate(sequences)]
    return [Reading(tokens[span], found[span], best[span]) for span in spans]
