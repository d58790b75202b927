"""Receives the node's events, updates the client's status, and passes each event on to the sinks."""

import threading
import time

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus


class Observer:
    """A `Report` that any thread may call and that never raises. A slow sink needs `background_sink`."""

    def __init__(self) -> None:
        self.status = ClientStatus()
        self.sinks: list[events.Report] = []
        self._lock = threading.RLock()
        self._failed: list[events.Report] = []

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            for sink in (self._update_status, *self.sinks):
                try:
                    sink(event)
                except Exception as error:  # noqa: BLE001 - a reporting error must not stop training
                    if sink not in self._failed:
                        self._failed.append(sink)
                        self.warn(f"a {type(event).__name__} event could not be reported ({error!r})")

    def warn(self, message: str) -> None:
        self(events.Trouble(message))

    def _update_status(self, event: events.Event) -> None:
        self.status = self.status.after(event, time.monotonic())
