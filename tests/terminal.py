"""A program in a real pseudo-terminal, and what a person would see there."""

import copy
import fcntl
import os
import select
import signal
import subprocess
import termios
import time
from contextlib import suppress

import pyte

TIMEOUT = 240
_ALTERNATE_SCREEN = 1049


class _Screen(pyte.Screen):
    """With the alternate screen, which pyte lacks."""

    main_screen = None

    def set_mode(self, *modes, **kind):
        if _ALTERNATE_SCREEN in modes:
            self.main_screen = copy.deepcopy(self.buffer), self.cursor.x, self.cursor.y
        super().set_mode(*modes, **kind)

    def reset_mode(self, *modes, **kind):
        if _ALTERNATE_SCREEN in modes and self.main_screen:
            (self.buffer, self.cursor.x, self.cursor.y), self.main_screen = self.main_screen, None
        super().reset_mode(*modes, **kind)


class Terminal:
    def __init__(self, columns=80, rows=24):
        self.master, self.slave = os.openpty()
        self.screen, self.received, self.process = _Screen(columns, rows), b"", None
        self._stream = pyte.ByteStream(self.screen)
        self.resize(columns, rows)
        self._modes = termios.tcgetattr(self.slave)

    def start(self, command, variables=None, **options):
        inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
        usual = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=inherited | usual | (variables or {}),
            start_new_session=True,
            preexec_fn=self._become_controlling,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | options,
        )
        return self

    def _become_controlling(self):
        fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)  # however the tests were started

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, keys):
        os.write(self.master, keys.encode())

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    @property
    def is_full_screen(self):
        return self.screen.main_screen is not None

    @property
    def has_original_modes(self):
        return termios.tcgetattr(self.master) == self._modes

    @property
    def is_restored(self):
        wraps, has_cursor = pyte.modes.DECAWM in self.screen.mode, not self.screen.cursor.hidden
        return wraps and has_cursor and self.has_original_modes and not self.is_full_screen

    def read(self, seconds=0.0):
        before = len(self.received)
        while select.select([self.master], [], [], seconds)[0] and (data := os.read(self.master, 1 << 16)):
            self.received, seconds = self.received + data, 0.0
            self._stream.feed(data)
        return len(self.received) - before

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (found := condition()):
            has_ended = self.process.poll() is not None
            self.read(0.2)
            assert (not has_ended and time.monotonic() < deadline) or condition(), self.text
        return found

    def wait_for(self, *words):
        self.wait_until(lambda: all(map(self.text.__contains__, words)))

    def finish(self):
        """The exit code."""
        self.wait_until(lambda: self.process.poll() is not None)
        self.read()
        return self.process.returncode

    def hang_up(self):
        os.close(self.master)
        self.master = None

    def close(self):
        if self.process and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        os.close(self.slave)
        if self.master is not None:
            self.hang_up()
