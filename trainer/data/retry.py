"""Retrying with backoff when a data host fails."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trainer.errors import TrainerError

T = TypeVar("T")

TIMEOUT = 10.0  # seconds without a byte received
LONGEST_REPLY = 120.0  # seconds
BACKOFF_SECONDS = (0.0, 0.5, 1.0, 2.0, 4.0)  # the first retry is for a stale keep-alive connection


class DataUnavailable(TrainerError):
    """A temporary failure of the data's host."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what} is unavailable ({reason}): check the network and the run's data location")


def with_retries(attempt: Callable[[], T]) -> T:
    for pause in BACKOFF_SECONDS:
        with suppress(DataUnavailable):
            return attempt()
        time.sleep(pause * random.uniform(0.5, 1))  # jitter, since all clients fail at the same time
    return attempt()
