"""Trying again when a data host fails."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trainer.errors import TrainerError

T = TypeVar("T")

TIMEOUT = 10.0  # seconds of silence
LONGEST_REPLY = 120.0  # seconds
PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)  # the first is for a kept connection that had gone stale


class DataUnavailable(TrainerError):
    """The data's host is not serving it now, and may well later."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what} is unavailable ({reason}): check the network and the run's data location")


def with_retries(attempt: Callable[[], T]) -> T:
    for pause in PAUSES:
        with suppress(DataUnavailable):
            return attempt()
        time.sleep(pause * random.uniform(0.5, 1))  # all clients fail together, and should not return so
    return attempt()
