"""Getting an answer from one of several endpoints: retries, fail-over, rate limits and lagging nodes."""

import asyncio
import json
import random
import time
from contextlib import suppress
from typing import Any, cast

from solana.rpc.async_api import AsyncClient
from solana.rpc.commitment import Confirmed
from solders.rpc.requests import Body

from chain_client.chain.errors import RpcRefusal
from chain_client.chain.routes import Route, Routes
from chain_client.chain.wire import Fault, Parser, Wire
from chain_client.errors import UserError

RETRY_PAUSES = (0.25, 1.0)
LONGEST_WAIT = 10.0
# Nodes in good health are a few slots apart.
LAGGING_SLOTS = 64


class Transport:
    """Stands in for solana-py's HTTP provider. Every failure is an `RpcUnavailable`."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._wires = {route: Wire(route.endpoint) for route in routes.all}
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
            if isinstance(genesis, Fault):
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
        faults: dict[Route, Fault] = {}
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
                except Fault as fault:
                    faults[route] = fault
                    self._failed(route, fault)
                    continue
                if slot is None or slot >= floor:
                    self.floor = max(self.floor, (slot or 0) - LAGGING_SLOTS)
                    self._routes.answered(route)
                    return answer
                stale.append((slot, answer))
                if slot < floor - LAGGING_SLOTS:
                    self._failed(route, Fault(self._wires[route].failure("has fallen behind the chain")))
        if not stale:
            raise next(iter(faults.values())).error from None
        # Nobody has anything newer: the network was reset, or the floor came from a false reply.
        self.floor, answer = max(stale, key=lambda reply: reply[0])
        return answer

    async def _ask(self, route: Route, body: dict[str, Any], parser: Parser | None) -> tuple[Any, int | None]:
        wire = self._wires[route]
        if (limited := route.limited_until - time.monotonic()) > 0:
            remedy = "wait, or use another --rpc"
            raise Fault(wire.failure(f"is limiting our requests for {limited:.0f} s more", remedy))
        if not route.verified:
            if isinstance(genesis := await self._genesis(route), Fault):
                raise genesis
            if mismatch := self._admit(route, genesis):
                raise Fault(wire.failure("cannot stand in", mismatch), lasting=True)
        return await wire.ask(body, parser)

    async def _genesis(self, route: Route) -> Any:
        try:
            return (await self._wires[route].ask({"method": "getGenesisHash"}))[0]
        except Fault as fault:
            return fault
        except RpcRefusal as refusal:
            return Fault(refusal, lasting=True)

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

    def _failed(self, route: Route, fault: Fault) -> None:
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
            with suppress(RpcRefusal):
                await self._ask(route, {"method": "getSlot", "params": [options]}, None)
        except Fault as fault:
            self._failed(route, fault)
        else:
            self._routes.answered(route)


class Client(AsyncClient):
    def __init__(self, transport: Transport) -> None:
        # Skips AsyncClient's own constructor, which would only open an HTTP session for us to discard.
        super(AsyncClient, self).__init__(Confirmed)
        self._provider = cast(Any, transport)
