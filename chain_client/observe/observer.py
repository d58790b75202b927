"""Where the node's events arrive: they update the picture, and then go to each sink."""

import threading
import time
from collections.abc import Callable

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus


class Observer:
    """A `Report` that any thread may call, and that never raises. Sinks must not wait: see `outlet`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.picture = ClientStatus()
        self.sinks: list[events.Report] = []
        self._clock = clock
        self._lock = threading.RLock()
        self._faulty: list[events.Report] = []

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            for sink in (self._fold, *self.sinks):
                try:
                    sink(event)
                except Exception as error:  # noqa: BLE001 - no fault in showing the work is worth the work
                    if sink not in self._faulty:
                        self._faulty.append(sink)
                        self.warn(f"a {type(event).__name__} event could not be reported ({error!r})")

    def warn(self, message: str) -> None:
        self(events.Trouble(message))

    def _fold(self, event: events.Event) -> None:
        self.picture = self.picture.after(event, self._clock())
