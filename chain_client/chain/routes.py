"""Which of a connection's endpoints to use."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from chain_client.chain.endpoint import Endpoint
from chain_client.concurrency import Signal

log = logging.getLogger(__name__)

FIRST_REST = 5.0
LONGEST_REST = 60.0


@dataclass(eq=False)
class Route:
    """Times are on the monotonic clock."""

    endpoint: Endpoint
    verified: bool = False  # known to be on the same cluster as the others
    compresses: bool = True
    well: bool = True
    rest: float = 0.0
    probe_at: float = 0.0
    limited_until: float = 0.0  # what its Retry-After asked for


class Routes:
    """The first that is well is in use. One that failed is left alone until a probe finds it well."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.all = [Route(endpoint, verified=len(endpoints) == 1) for endpoint in endpoints]
        self.current = self.all[0]
        self.switched = Signal()

    def in_order(self) -> list[Route]:
        """Those that are well, and then the others, of which the one that failed last comes last."""
        return sorted(self.all, key=lambda route: (not route.well, 0 if route.well else route.probe_at))

    def due_a_probe(self) -> list[Route]:
        if len(self.all) == 1:
            return []
        now = time.monotonic()
        return [
            route for route in self.all if not route.well and now >= max(route.probe_at, route.limited_until)
        ]

    def failed(self, route: Route, cause: Exception) -> None:
        now = time.monotonic()
        # Requests that fail together count once, and an endpoint that has long been well starts afresh.
        if now >= route.probe_at:
            relapse = now < route.probe_at + LONGEST_REST
            route.rest = min(2 * route.rest, LONGEST_REST) if route.rest and relapse else FIRST_REST
        route.well, route.probe_at = False, now + route.rest
        if self._switch():
            log.warning("%s (using %s meanwhile)", cause, self.current.endpoint)

    def answered(self, route: Route) -> None:
        route.well = True
        if self._switch():
            log.warning("the RPC at %s is well again, and in use", self.current.endpoint)

    def _switch(self) -> bool:
        best = next((route for route in self.all if route.well), self.current)
        if best is self.current:
            return False
        self.current = best
        self.switched.notify()
        return True
