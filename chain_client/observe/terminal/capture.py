"""Captures what libraries and child processes print, which would otherwise corrupt the full-screen view."""

import os
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

_MAX_LINE = 2000
_CLOSING_SECONDS = 2.0
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def captured(descriptors: Sequence[int], on_line: Callable[[str], None]) -> Iterator[None]:
    """Within the block, a thread calls `on_line` with each line written to these file descriptors."""
    source, sink = os.pipe()
    end_marker = secrets.token_hex()  # a child that outlives the block keeps the pipe open, so no EOF comes
    reader = threading.Thread(target=_read, args=(source, end_marker, on_line), name="capture", daemon=True)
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
        os.write(sink, f"\n{end_marker}\n".encode())
        os.close(sink)
        reader.join(_CLOSING_SECONDS)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _read(source: int, end_marker: str, on_line: Callable[[str], None]) -> None:
    with open(source, encoding="utf-8", errors="replace", newline="\n") as pipe:
        while (line := pipe.readline(_MAX_LINE)) not in ("", f"{end_marker}\n"):
            # A progress bar redraws itself after a carriage return, and only its last state matters.
            if text := _COLOURS.sub("", line).rstrip().rpartition("\r")[2]:
                on_line(text.expandtabs())
