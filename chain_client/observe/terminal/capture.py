"""Catching what libraries and child processes print, which would otherwise land in the middle of the view."""

import os
import re
import select
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

_PIECE_BYTES = 1 << 16
_LONGEST_LINE = 2000
_CLOSING_SECONDS = 2.0
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def captured(descriptors: Sequence[int], take: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `take` gets each line written to these descriptors, in a thread of its own."""
    (source, sink), (closed, close) = os.pipe(), os.pipe()
    reader = threading.Thread(target=_read, args=(source, closed, take), name="capture", daemon=True)
    reader.start()
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    for descriptor in descriptors:
        os.dup2(sink, descriptor)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(sink)
        os.close(close)  # a child that outlives us keeps the other pipe open
        reader.join(_CLOSING_SECONDS)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _read(source: int, closed: int, take: Callable[[str], None]) -> None:
    def pass_on(line: bytes) -> None:
        # A progress bar redraws itself after a carriage return, and only its last state matters.
        text = _COLOURS.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]
        if text:
            take(text.expandtabs())

    unfinished = b""
    while source in select.select([source, closed], [], [])[0] and (piece := os.read(source, _PIECE_BYTES)):
        *lines, unfinished = (unfinished + piece).split(b"\n")
        if len(unfinished) > _LONGEST_LINE:
            lines, unfinished = [*lines, unfinished], b""
        for line in lines:
            pass_on(line)
    pass_on(unfinished)
    os.close(source)
    os.close(closed)
