"""Waiting for several other machines at once."""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 16


def in_parallel(work: Callable[[T], R], items: Iterable[T], concurrency: int = CONCURRENCY) -> list[R]:
    """As `map`, stopping at the first failure. Unlike a pool's threads, these never hold up an exit."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def take_turns() -> None:
        while not failures:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = work(item)
            except BaseException as error:  # noqa: BLE001 - raised again in the caller
                failures.append(error)

    threads = [Thread(target=take_turns, daemon=True) for _ in range(min(concurrency, len(waiting)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[place] for place in range(len(results))]
