"""A bounded queue to a thread, so that a stalled pipe, disk or server cannot block the node."""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TextIO, TypeVar

T = TypeVar("T")

BACKLOG = 10_000
CLOSING_SECONDS = 5.0


@contextmanager
def background_sink(
    name: str, consume: Callable[[Iterator[T]], None], warn: Callable[[str], None]
) -> Iterator[Callable[[T], None]]:
    """Yields a non-blocking `put`. A thread runs `consume` on the items that are put, until the block ends.

    Items beyond `BACKLOG` are dropped, and a consumer that fails is not restarted.
    """
    queue = SimpleQueue[T | None]()  # None ends it
    dropped = 0

    def put(item: T) -> None:
        nonlocal dropped
        if not thread.is_alive():
            return
        if queue.qsize() < BACKLOG:
            queue.put(item)
        else:
            dropped += 1

    def items() -> Iterator[T]:
        reported = 0
        while (item := queue.get()) is not None:
            yield item
            if (lost := dropped - reported) and queue.qsize() <= 1:
                reported += lost
                warn(f"{name} fell behind and dropped {lost:,} entries")

    def run() -> None:
        try:
            consume(items())
        except Exception as error:  # noqa: BLE001 - a full disk or a library's bug must not stop training
            # Only an OS error's text is shown: a library's message may contain an API key.
            cause = (isinstance(error, OSError) and error.strerror) or type(error).__name__
            warn(f"{name} failed ({cause}); training continues without it")

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield put
    finally:
        queue.put(None)
        thread.join(CLOSING_SECONDS)


def write_lines(stream: TextIO, lines: Iterator[str]) -> None:
    for line in lines:
        write_all(stream.fileno(), f"{line}\n".encode(stream.encoding, "backslashreplace"))


def write_all(descriptor: int, data: bytes) -> None:
    """Bypasses Python's buffers: a thread blocked inside one makes the interpreter abort at exit."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
