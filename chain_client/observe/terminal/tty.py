"""The terminal itself: taking it over, painting it, and giving it back as it was."""

import os
import select
import termios
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from chain_client.observe.background_sink import write_all

_ALTERNATE_SCREEN = "\x1b[?1049h"
_BLANK = "\x1b[?25l\x1b[?7l\x1b[2J"  # with no cursor, and no wrapping: a wide row must not move the others
_GIVE_BACK = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_INPUT_FLAGS, _LOCAL_FLAGS, _CHARACTERS = 0, 3, 6
_USUAL_SIZE = 80, 24


class Tty:
    def __init__(self, keyboard: int, display: int, encoding: str) -> None:
        self._keyboard, self._display, self._encoding = keyboard, os.dup(display), encoding
        self._modes: tuple[list[Any], list[Any]] | None = None  # as we found them, and ours
        self._rows: Sequence[str] | None = None  # those on show
        self._discarding, self._has_discarded = threading.Lock(), False

    @property
    def is_taken(self) -> bool:
        return self._rows is not None

    @property
    def is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._display) == os.getpgrp()
        except OSError:  # it has hung up, or was never ours
            return False

    @property
    def size(self) -> tuple[int, int]:
        columns, rows = os.get_terminal_size(self._display)
        return (columns, rows) if columns and rows else _USUAL_SIZE

    def take(self) -> None:
        """Again, to start from a blank screen."""
        self.restore_modes()
        found, ours = termios.tcgetattr(self._keyboard), termios.tcgetattr(self._keyboard)
        ours[_INPUT_FLAGS] &= ~termios.IXON  # a stray Ctrl-S would freeze the view
        ours[_LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
        ours[_CHARACTERS][termios.VMIN], ours[_CHARACTERS][termios.VTIME] = 0, 0
        self._modes = found, ours
        termios.tcsetattr(self._keyboard, termios.TCSANOW, ours)
        codes, self._rows = _BLANK if self.is_taken else _ALTERNATE_SCREEN + _BLANK, ()
        self._write(codes)

    def paint(self, rows: Sequence[str]) -> None:
        """Only the rows that have changed are sent."""
        pairs = enumerate(zip_longest(rows, self._rows or (), fillvalue=""), 1)
        self._write("".join(f"\x1b[{number}H\x1b[2K{row}" for number, (row, old) in pairs if row != old))
        self._rows = rows

    def give_back(self) -> None:
        self.restore_modes()
        if self.is_taken:
            self._rows = None
            self._write(_GIVE_BACK)

    def restore_modes(self) -> None:
        """This never waits. Modes that the shell has set since are left alone."""
        modes, self._modes = self._modes, None
        with suppress(termios.error):
            if modes and termios.tcgetattr(self._keyboard)[_LOCAL_FLAGS] == modes[1][_LOCAL_FLAGS]:
                termios.tcsetattr(self._keyboard, termios.TCSANOW, modes[0])

    def discard_output(self) -> None:
        """Frees a write that waits for a terminal which has stopped reading."""
        with self._discarding, suppress(termios.error):
            termios.tcflush(self._display, termios.TCOFLUSH)
            self._has_discarded = True
            for action in (termios.TCOOFF, termios.TCOON):  # on Linux, the flush alone wakes no writer
                termios.tcflow(self._display, action)

    def print(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._write(f"{line}\n")

    def keys(self) -> bytes:
        """What has been typed since the last call."""
        return os.read(self._keyboard, 1024) if select.select([self._keyboard], [], [], 0)[0] else b""

    def _write(self, text: str) -> None:
        write_all(self._display, text.encode(self._encoding, "backslashreplace"))
        with self._discarding:
            has_discarded, self._has_discarded = self._has_discarded, False
        if has_discarded and not self.is_taken:  # the codes that gave it back may have gone with the rest
            self._write(_GIVE_BACK)
