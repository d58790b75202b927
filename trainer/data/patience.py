"""Waiting for other machines: trying again, and waiting for several at once."""

import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread
from typing import TypeVar

from trainer.errors import TrainerError

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT = 10.0  # seconds of silence
LONGEST_REPLY = 120.0  # seconds
PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)  # the first is for a kept connection that had gone stale
PARALLEL = 16


class Unavailable(TrainerError):
    """The data's host is not serving it now, and may well later."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what} is unavailable ({reason}): check the network and the run's data location")


def with_retries(attempt: Callable[[], T]) -> T:
    for pause in PAUSES:
        with suppress(Unavailable):
            return attempt()
        time.sleep(pause * random.uniform(0.5, 1))  # all clients fail together, and should not return so
    return attempt()


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `map`, stopping at the first failure. Unlike a pool's threads, these never hold up an exit."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[Exception] = []

    def take_turns() -> None:
        while not failures:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = work(item)
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                failures.append(error)

    threads = [Thread(target=take_turns, daemon=True) for _ in items[:PARALLEL]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[place] for place in range(len(items))]
