"""Simulated time. A task is a generator that yields a number of seconds, or a `Signal` to wait for."""

import heapq
from itertools import count


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._queue, self._order = [], count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def run(self, is_done, end):
        while self._queue and self._queue[0][0] <= end and not is_done():
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)


class Task:
    """It runs until it is cancelled, or its `owner` is no longer `alive`."""

    def __init__(self, timeline, owner, steps):
        self._timeline, self._owner, self._steps = timeline, owner, steps
        self.done = False
        self.wake()

    def wake(self, seconds=0):
        self._timeline.after(seconds, self._advance)

    def cancel(self):
        self.done = True

    def _advance(self):
        if self.done or not self._owner.alive:
            return
        wait = next(self._steps, None)
        if wait is None:
            self.done = True
        elif isinstance(wait, Signal):
            wait.waiters.append(self)
        else:
            self.wake(wait)


class Signal:
    def __init__(self):
        self.waiters = []

    def notify(self):
        waiters, self.waiters = self.waiters, []
        for task in waiters:
            task.wake()

    def until(self, condition):
        while not condition():
            yield self


def retry_pauses():
    pause = 0.25
    while True:
        yield pause
        pause = min(2 * pause, 2.0)
