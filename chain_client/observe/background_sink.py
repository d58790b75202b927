"""Handing things to a thread, so that a stalled pipe, disk or server holds up nothing else."""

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
    """Yields a function that never waits. `consume` gets what it is given, until the block ends.

    What a slow consumer has no room for is dropped, and a consumer that fails is not tried again.
    """
    waiting = SimpleQueue[tuple[T] | None]()
    dropped = 0

    def put(item: T) -> None:
        nonlocal dropped
        if not thread.is_alive():
            return
        if waiting.qsize() < BACKLOG:
            waiting.put((item,))
        else:
            dropped += 1

    def items() -> Iterator[T]:
        admitted = 0
        while entry := waiting.get():
            yield entry[0]
            if (lost := dropped - admitted) and waiting.qsize() <= 1:
                admitted += lost
                warn(f"{name} fell behind, and missed {lost:,} entries")

    def run() -> None:
        try:
            consume(items())
        except Exception as error:  # noqa: BLE001 - a full disk or a library's fault must not end training
            # Only the system's words are repeated: a library's may quote a key.
            cause = (isinstance(error, OSError) and error.strerror) or type(error).__name__
            warn(f"{name} has failed ({cause}); training goes on without it")

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield put
    finally:
        waiting.put(None)
        thread.join(CLOSING_SECONDS)


def write_lines(stream: TextIO, lines: Iterator[str]) -> None:
    for line in lines:
        write_all(stream.fileno(), f"{line}\n".encode(stream.encoding, "backslashreplace"))


def write_all(descriptor: int, data: bytes) -> None:
    """Past Python's buffers: a thread that is stuck inside one makes the interpreter abort as it exits."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
