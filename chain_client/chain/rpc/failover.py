"""Which of a connection's endpoints to use."""

import asyncio
import json
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from solana.rpc.async_api import AsyncClient
from solana.rpc.commitment import Confirmed
from solders.rpc.requests import Body

from chain_client.chain.errors import RpcRejected
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.rpc.http import HttpClient, HttpError, Parser
from chain_client.concurrency import Signal
from chain_client.errors import UserError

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


RETRY_PAUSES = (0.25, 1.0)
LONGEST_WAIT = 10.0
# Nodes in good health are a few slots apart.
LAGGING_SLOTS = 64


class Transport:
    """Stands in for solana-py's HTTP provider. Every failure is an `RpcUnavailable`."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._wires = {route: HttpClient(route.endpoint) for route in routes.all}
        self._probes: dict[Route, asyncio.Task[None]] = {}
        self._cluster: tuple[Route, Any] | None = None  # the first to answer, and its genesis hash
        self.floor = 0  # a reply from before this slot is out of date

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)
        for wire in self._wires.values():
            await wire.close()

    async def require_one_cluster(self) -> None:
        """Endpoints that do not answer now are checked before their first use."""
        routes = [route for route in self._routes.all if not route.verified]
        for route, genesis in zip(routes, await asyncio.gather(*map(self._genesis, routes)), strict=True):
            if isinstance(genesis, HttpError):
                self._failed(route, genesis)
            elif mismatch := self._admit(route, genesis):
                raise UserError(mismatch)

    async def make_request(self, body: Body, reply_type: Any) -> Any:
        def parse(result: Any) -> Any:
            return reply_type.from_json(json.dumps({"jsonrpc": "2.0", "id": 0, "result": result}))

        return await self.request(json.loads(body.to_json()), parse)

    async def request(self, body: dict[str, Any], parser: Parser | None = None) -> Any:
        self._start_probes()
        if body["method"] == "sendTransaction":
            # The caller must know how many copies have left, so it does its own resending.
            return await self._ask_in_turn(self._routes.in_order()[:1], body, parser, ())
        return await self._ask_in_turn(self._routes.in_order(), body, parser, RETRY_PAUSES)

    async def _ask_in_turn(
        self, routes: list[Route], body: dict[str, Any], parser: Parser | None, pauses: tuple[float, ...]
    ) -> Any:
        faults: dict[Route, HttpError] = {}
        stale: list[tuple[int, Any]] = []
        for pause in (0.0, *pauses):
            if not (
                routes := [route for route in routes if route not in faults or not faults[route].lasting]
            ):
                break
            limited = min(route.limited_until for route in routes) - time.monotonic()
            if 0 < (wait := max(limited, pause * random.uniform(0.75, 1.25))) <= LONGEST_WAIT:
                await asyncio.sleep(wait + 0.001)
            for route in routes:
                floor = self.floor
                try:
                    answer, slot = await self._ask(route, body, parser)
                except HttpError as fault:
                    faults[route] = fault
                    self._failed(route, fault)
                    continue
                if slot is None or slot >= floor:
                    self.floor = max(self.floor, (slot or 0) - LAGGING_SLOTS)
                    self._routes.answered(route)
                    return answer
                stale.append((slot, answer))
                if slot < floor - LAGGING_SLOTS:
                    self._failed(route, HttpError(self._wires[route].failure("has fallen behind the chain")))
        if not stale:
            raise next(iter(faults.values())).error from None
        # Nobody has anything newer: the network was reset, or the floor came from a false reply.
        self.floor, answer = max(stale, key=lambda reply: reply[0])
        return answer

    async def _ask(self, route: Route, body: dict[str, Any], parser: Parser | None) -> tuple[Any, int | None]:
        wire = self._wires[route]
        if (limited := route.limited_until - time.monotonic()) > 0:
            remedy = "wait, or use another --rpc"
            raise HttpError(wire.failure(f"is limiting our requests for {limited:.0f} s more", remedy))
        if not route.verified:
            if isinstance(genesis := await self._genesis(route), HttpError):
                raise genesis
            if mismatch := self._admit(route, genesis):
                raise HttpError(wire.failure("cannot stand in", mismatch), lasting=True)
        return await wire.ask(body, parser)

    async def _genesis(self, route: Route) -> Any:
        try:
            return (await self._wires[route].ask({"method": "getGenesisHash"}))[0]
        except HttpError as fault:
            return fault
        except RpcRejected as refusal:
            return HttpError(refusal, lasting=True)

    def _admit(self, route: Route, genesis: Any) -> str | None:
        """Returns why not, if the route is on another cluster."""
        first, expected = self._cluster = self._cluster or (route, genesis)
        route.verified = genesis == expected
        if route.verified:
            return None
        return (
            f"{first.endpoint} and {route.endpoint} are on different clusters; "
            "give --rpc, --rpc-2 and --rpc-3 for one cluster"
        )

    def _failed(self, route: Route, fault: HttpError) -> None:
        route.limited_until = max(route.limited_until, time.monotonic() + fault.retry_after)
        # What answers at that address next may be another network.
        route.verified = len(self._routes.all) == 1
        self._routes.failed(route, fault.error)

    def _start_probes(self) -> None:
        for route in self._routes.due_a_probe():
            if route not in self._probes or self._probes[route].done():
                self._probes[route] = asyncio.create_task(self._probe(route))

    async def _probe(self, route: Route) -> None:
        """In the background, so that no real request waits for an endpoint that still hangs."""
        options = {"commitment": "confirmed", "minContextSlot": self.floor}
        try:
            with suppress(RpcRejected):
                await self._ask(route, {"method": "getSlot", "params": [options]}, None)
        except HttpError as fault:
            self._failed(route, fault)
        else:
            self._routes.answered(route)


class Client(AsyncClient):
    def __init__(self, transport: Transport) -> None:
        # Skips AsyncClient's own constructor, which would only open an HTTP session for us to discard.
        super(AsyncClient, self).__init__(Confirmed)
        self._provider = cast(Any, transport)
