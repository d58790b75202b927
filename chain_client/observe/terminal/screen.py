"""The full-screen view's life. A thread of its own draws it, so a stalled terminal holds up nothing else.

The view is up only while the process is in the foreground. Otherwise its lines are printed plainly.
"""

import locale
import os
import signal
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from chain_client.node import events
from chain_client.observe.log import TextLog
from chain_client.observe.observer import Observer
from chain_client.observe.terminal.capture import captured
from chain_client.observe.terminal.format import farewell
from chain_client.observe.terminal.tty import Tty
from chain_client.observe.terminal.view import draw

_TICK_SECONDS = 0.1
_FRAME_SECONDS = 1.0
_STALLED_SECONDS = 2.0
_LOG_LINES = 200
_KEPT_LINES = 1000
_WORTH_KEEPING = events.Notice, events.Trouble, events.HealthChanged, events.Dropped, events.Finished
_QUIT, _REDRAW = (b"q", b"Q"), b"\x0c"


def has_terminal() -> bool:
    """A script's background job has none for input, and several may share the one for output."""
    is_capable = os.environ.get("TERM", "").lower() not in ("", "dumb", "unknown")
    return is_capable and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


@contextmanager
def full_screen(observer: Observer, *, keep_log: bool) -> Iterator[None]:
    """Notices, warnings and the model's folder stay on the terminal after it; with `keep_log`, all lines."""
    # In the C locale Python writes UTF-8, which the terminal may not know.
    is_unicode = all(name.lower().startswith("utf") for name in (sys.stdout.encoding, locale.getencoding()))
    tty = Tty(sys.stdin.fileno(), sys.stdout.fileno(), "utf-8" if is_unicode else "ascii")
    screen = _Screen(tty, observer, is_unicode, keep_log)
    observer.sinks.append(screen.take_note)
    with ExitStack() as stack:
        stack.enter_context(_handling(signal.SIGTTOU, signal.SIG_IGN))  # we may tidy up from the background
        stack.enter_context(_handling(signal.SIGCONT, lambda *_: screen.spoil()))
        for number in (signal.SIGTSTP, signal.SIGQUIT):
            stack.enter_context(_handling(number, lambda number, _: screen.step_aside(number)))
        stack.enter_context(screen.running())
        stack.enter_context(
            captured([fd for fd in (1, 2) if os.isatty(fd)], lambda line: observer(events.Notice(line)))
        )
        yield


@contextmanager
def _handling(number: int, handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


class _Screen:
    def __init__(self, tty: Tty, observer: Observer, is_unicode: bool, keep_log: bool) -> None:
        self._tty, self._observer, self._is_unicode, self._keep_log = tty, observer, is_unicode, keep_log
        self._log = deque[str](maxlen=_LOG_LINES)
        self._unprinted = deque[str](maxlen=_KEPT_LINES)  # until the view is next down
        self._fresh: list[str] = []
        self._format = TextLog(self._fresh.append)
        self._turn = threading.RLock()  # at the terminal
        self._closing = threading.Event()
        self._is_spoilt = self._is_broken = False
        self._size, self._frame = (0, 0), 0

    def take_note(self, event: events.Event) -> None:
        self._format(event)
        self._log.extend(self._fresh)
        if self._keep_log or not self._tty.is_taken or isinstance(event, _WORTH_KEEPING):
            self._unprinted.extend(self._fresh)
        self._fresh.clear()

    def spoil(self) -> None:
        self._is_spoilt = True

    def step_aside(self, number: int) -> None:
        """Give the terminal back, and then let the signal do what it usually does."""
        has_turn = self._turn.acquire(timeout=_STALLED_SECONDS)
        try:
            self._tty.restore_modes()
            if has_turn:
                with suppress(OSError):
                    self._tty.give_back()
            with _handling(number, signal.SIG_DFL):
                signal.raise_signal(number)
        finally:
            if has_turn:
                self._turn.release()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="screen", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._unprinted.extend(farewell(self._observer.picture))
            self._closing.set()
            thread.join(_STALLED_SECONDS)
            if thread.is_alive():
                self._tty.discard_output()
                thread.join(_STALLED_SECONDS)
                self._tty.restore_modes()

    def _run(self) -> None:
        with suppress(OSError):  # the terminal has gone
            while not self._closing.is_set():
                with self._turn:
                    self._tick()
                self._closing.wait(_TICK_SECONDS)
            with self._turn:
                self._print()

    def _tick(self) -> None:
        if self._is_broken or not self._tty.is_in_foreground:
            self._print()
            return
        try:
            self._show()
        except (OSError, termios.error):
            self._is_broken = True
        except Exception as error:  # noqa: BLE001 - plain lines will do
            self._is_broken = True
            self._tty.give_back()
            self._observer.warn(f"the full-screen view has failed ({error!r}); training goes on without it")

    def _print(self) -> None:
        self._tty.give_back()
        self._tty.print([self._unprinted.popleft() for _ in range(len(self._unprinted))])

    def _show(self) -> None:
        keys = self._tty.keys() if self._tty.is_taken else b""
        if keys in _QUIT:  # alone, so that pasted text does not end training
            os.kill(os.getpid(), signal.SIGINT)
        size, now = self._tty.size, time.monotonic()
        frame = int(now / _FRAME_SECONDS)
        if self._is_spoilt or keys == _REDRAW or size != self._size or not self._tty.is_taken:
            self._is_spoilt, self._size = False, size
            self._tty.take()
        elif frame == self._frame:
            return
        self._frame = frame
        self._tty.paint(
            draw(self._observer.picture, self._log.copy(), now, size, is_unicode=self._is_unicode)
        )
