"""An event loop that skips ahead to its next timer, runs thread work inline, and can suspend a process."""

import asyncio
import selectors
from contextvars import ContextVar

PROCESS = ContextVar("process", default=None)  # the simulated process that a task belongs to


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())
        self._suspended = {}  # each process's callbacks that have become due

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        outcome = self.create_future()
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001 - raised again in the caller
            outcome.set_exception(error)
        return outcome

    def call_soon(self, callback, *arguments, context=None):
        if self._suspended and context is not None and context.get(PROCESS) in self._suspended:
            return self._suspended[context[PROCESS]].append((callback, arguments, context))
        return super().call_soon(callback, *arguments, context=context)

    def suspend(self, process):
        """As SIGSTOP: its timers expire, but none of its tasks runs."""
        self._suspended.setdefault(process, [])

    def resume(self, process):
        for callback, arguments, context in self._suspended.pop(process, ()):
            self.call_soon(callback, *arguments, context=context)
