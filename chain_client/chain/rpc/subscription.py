"""Watching one account over a WebSocket, with HTTP reads to cover for it."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncGenerator
from contextlib import suppress
from enum import Enum, auto

from solders.pubkey import Pubkey
from solders.sysvar import CLOCK
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc.accounts import COMPRESSED, PLAIN, AccountAtSlot, decode_accounts
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.failover import Route
from chain_client.concurrency import Signal, unless

log = logging.getLogger(__name__)

QUIET_SECONDS = 15.0
POLL_SECONDS = 3.0
LOOPBACK_POLL_SECONDS = 0.1
FIRST_RECONNECT_PAUSE = 0.25
LONGEST_RECONNECT_PAUSE = 30.0
STAND_IN_SECONDS = 120.0
_HANDSHAKE_SECONDS = 10.0
_MAX_MESSAGE_BYTES = 1 << 20
_BACKLOG = 256
# websockets raises ImportError for a SOCKS proxy that it lacks the package for.
_FAILURES = (OSError, WebSocketException, ImportError, ValueError, RecursionError)

# websockets logs the handshake, API key included. This logger is outside the hierarchy, and off.
_SILENT = logging.Logger("websocket")
_SILENT.disabled = True


class _Socket(Enum):
    UP = auto()
    DOWN = auto()


async def watch(
    connection: Connection, address: Pubkey, telltale: int
) -> AsyncGenerator[AccountAtSlot, None]:
    """Readings of the account, for ever and through any outage. They may repeat, or come out of order.

    Every change must show in the account's last `telltale` bytes. Only those are read to check on a socket
    that has been quiet.
    """
    poll_seconds = LOOPBACK_POLL_SECONDS if connection.is_loopback else POLL_SECONDS
    listener = _Listener(connection, address)
    listening = asyncio.create_task(listener.run())
    socket, outage = _Socket.DOWN, False
    latest: AccountAtSlot | None = None
    event: AccountAtSlot | _Socket | None = socket
    try:
        while True:
            if isinstance(event, AccountAtSlot):
                latest = event
                yield event
            else:
                # The socket came up, went down or said nothing. In each case it may have missed a change.
                socket = event or socket
                try:
                    reading = await connection.read(address, compressed=True)
                except RpcUnavailable as error:
                    if not outage:
                        log.warning("%s (still trying)", error)
                    outage = True
                else:
                    latest, outage = reading, False
                    yield reading
            if socket is _Socket.UP and not outage and latest and latest.account:
                while (event := await listener.next(QUIET_SECONDS)) is None:
                    if await _has_changed(connection, address, latest, telltale):
                        # The news may be on its way.
                        if (event := await listener.next(poll_seconds)) is None:
                            log.info("the subscription missed a change; opening a new one")
                            listener.abandon.notify()
                            event = _Socket.DOWN
                        break
            else:
                event = await listener.next(poll_seconds)
    finally:
        listening.cancel()
        await asyncio.wait([listening])


async def can_subscribe(connection: Connection) -> bool:
    listener = _Listener(connection, CLOCK)
    return await unless(listener.next(2 * _HANDSHAKE_SECONDS), listener.run()) is _Socket.UP


async def _has_changed(connection: Connection, address: Pubkey, latest: AccountAtSlot, telltale: int) -> bool:
    known = latest.account.data if latest.account else b""
    try:
        now = await connection.read_part(address, max(len(known) - telltale, 0), telltale)
    except RpcUnavailable:
        return False
    return now.slot >= latest.slot and (now.account is None or now.account.data != known[-telltale:])


class _Listener:
    """Keeps one socket open: at the endpoint in use, or for a while at another when that one's fails."""

    def __init__(self, connection: Connection, address: Pubkey) -> None:
        self._connection, self._address = connection, address
        self._events: asyncio.Queue[AccountAtSlot | _Socket] = asyncio.Queue(_BACKLOG)
        self._uncompressed: set[Route] = set()
        self.abandon = Signal()

    async def next(self, seconds: float) -> AccountAtSlot | _Socket | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._events.get()
        return None

    async def run(self) -> None:
        clock, routes = asyncio.get_running_loop().time, self._connection.routes
        pause, turn = FIRST_RECONNECT_PAUSE, 0
        while True:
            opened, preferred = clock(), routes.current
            usable = [route for route in routes.in_order() if route.well and route.verified]
            moved = routes.switched.until(
                lambda: routes.current is not preferred,  # noqa: B023 - awaited here
                STAND_IN_SECONDS if usable and turn % len(usable) else None,
            )
            # A lone endpoint is all there is. Among several, only one that is known to be ours will do.
            route = usable[turn % len(usable)] if usable else preferred
            turn = turn + 1 if await unless(self._listen(route), moved) else 0
            await self._events.put(_Socket.DOWN)
            if clock() - opened > LONGEST_RECONNECT_PAUSE:
                pause = FIRST_RECONNECT_PAUSE
            await routes.switched.until(
                lambda: routes.current is not preferred,  # noqa: B023 - awaited here
                pause * random.uniform(0.75, 1.25),
            )
            pause = min(2 * pause, LONGEST_RECONNECT_PAUSE)

    async def _listen(self, route: Route) -> bool:
        """Returns True once the socket has failed."""
        try:
            if route.verified:
                await unless(self._subscribe(route), self.abandon.wait())
        except _FAILURES as error:
            # The error's text can hold the URL.
            log.info("no subscription at %s (%s); polling meanwhile", route.endpoint, type(error).__name__)
        return True

    async def _subscribe(self, route: Route) -> None:
        async with connect(
            route.endpoint.ws_url,
            proxy=None if route.endpoint.is_loopback else True,
            open_timeout=_HANDSHAKE_SECONDS,
            close_timeout=1,
            max_size=_MAX_MESSAGE_BYTES,
            logger=_SILENT,
        ) as socket:
            compressing = route.compresses and route not in self._uncompressed
            if not (compressing and await self._ask(socket, COMPRESSED)) and not await self._ask(
                socket, PLAIN
            ):
                raise ValueError("the subscription was refused")
            await self._events.put(_Socket.UP)
            async for message in socket:
                match json.loads(message):
                    case {"method": "accountNotification", "params": {"result": result}}:
                        try:
                            (reading,) = decode_accounts(result)
                        except ValueError:
                            self._uncompressed.add(route)
                            raise
                        await self._events.put(reading)

    async def _ask(self, socket: ClientConnection, encoding: str) -> bool:
        params = [str(self._address), {"encoding": encoding, "commitment": "confirmed"}]
        await socket.send(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": "accountSubscribe", "params": params})
        )
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            answer = json.loads(await socket.recv())
        return isinstance(answer, dict) and "result" in answer
