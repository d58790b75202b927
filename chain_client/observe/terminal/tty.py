"""Low-level terminal control: entering full-screen mode, painting rows, and restoring the terminal."""

import os
import select
import termios
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from chain_client.observe.background_sink import write_all

_ALTERNATE_SCREEN = "\x1b[?1049h"
_CLEAR = "\x1b[?25l\x1b[?7l\x1b[2J"  # also hides the cursor, and stops a wide row from wrapping
_RESTORE = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_IFLAG, _LFLAG, _CC = 0, 3, 6  # indices in the list from `tcgetattr`


class Tty:
    def __init__(self, input_fd: int, output_fd: int, encoding: str) -> None:
        self._input, self._output, self._encoding = input_fd, os.dup(output_fd), encoding
        self._modes: tuple[list[Any], list[Any]] | None = None  # the original modes, and ours
        self._rows: Sequence[str] | None = None  # what is on the screen
        self._discard_lock, self._has_discarded = threading.Lock(), False

    @property
    def is_full_screen(self) -> bool:
        return self._rows is not None

    @property
    def is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._output) == os.getpgrp()
        except OSError:  # the terminal has hung up, or is not our controlling terminal
            return False

    @property
    def size(self) -> tuple[int, int]:
        columns, rows = os.get_terminal_size(self._output)
        return (columns, rows) if columns and rows else (80, 24)

    def enter_full_screen(self) -> None:
        """Calling it again clears the screen."""
        self.restore_modes()
        original, ours = termios.tcgetattr(self._input), termios.tcgetattr(self._input)
        ours[_IFLAG] &= ~termios.IXON  # a stray Ctrl-S would freeze the view
        ours[_LFLAG] &= ~(termios.ECHO | termios.ICANON)
        ours[_CC][termios.VMIN], ours[_CC][termios.VTIME] = 0, 0
        self._modes = original, ours
        termios.tcsetattr(self._input, termios.TCSANOW, ours)
        codes, self._rows = _CLEAR if self.is_full_screen else _ALTERNATE_SCREEN + _CLEAR, ()
        self.write(codes)

    def paint(self, rows: Sequence[str]) -> None:
        """Sends only the rows that have changed, which spares slow links and the user's text selection."""
        pairs = enumerate(zip_longest(rows, self._rows or (), fillvalue=""), 1)
        self.write("".join(f"\x1b[{number}H\x1b[2K{row}" for number, (row, old) in pairs if row != old))
        self._rows = rows

    def restore(self) -> None:
        self.restore_modes()
        if self.is_full_screen:
            self._rows = None
            self.write(_RESTORE)

    def restore_modes(self) -> None:
        """Never blocks. Modes that the shell has set in the meantime are left alone."""
        modes, self._modes = self._modes, None
        with suppress(termios.error):
            if modes and termios.tcgetattr(self._input)[_LFLAG] == modes[1][_LFLAG]:
                termios.tcsetattr(self._input, termios.TCSANOW, modes[0])

    def discard_output(self) -> None:
        """Unblocks a write to a terminal that has stopped reading."""
        with self._discard_lock, suppress(termios.error):
            termios.tcflush(self._output, termios.TCOFLUSH)
            self._has_discarded = True
            for action in (termios.TCOOFF, termios.TCOON):  # on Linux, the flush alone wakes no writer
                termios.tcflow(self._output, action)

    def read_keys(self) -> bytes:
        """What has been typed since the last call."""
        return os.read(self._input, 1024) if select.select([self._input], [], [], 0)[0] else b""

    def write(self, text: str) -> None:
        write_all(self._output, text.encode(self._encoding, "backslashreplace"))
        with self._discard_lock:
            has_discarded, self._has_discarded = self._has_discarded, False
        if has_discarded and not self.is_full_screen:  # the restoring codes may have been discarded too
            self.write(_RESTORE)
