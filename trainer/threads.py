"""Running blocking network calls concurrently."""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 16


def in_parallel(work: Callable[[T], R], items: Iterable[T], concurrency: int = CONCURRENCY) -> list[R]:
    """Like `map`, stopping at the first failure. Uses daemon threads: an executor's would delay an exit."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def run() -> None:
        while not failures:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:  # noqa: BLE001 - raised again in the caller
                failures.append(error)

    threads = [Thread(target=run, daemon=True) for _ in range(min(concurrency, len(waiting)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]
