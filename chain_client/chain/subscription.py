"""Watching one account over a WebSocket, with HTTP reads to cover for it."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncGenerator
from contextlib import suppress
from enum import Enum, auto

from solders.account import Account
from solders.account_decoder import UiAccountEncoding
from solders.commitment_config import CommitmentLevel
from solders.errors import SerdeJSONError
from solders.pubkey import Pubkey
from solders.rpc.config import RpcAccountInfoConfig
from solders.rpc.requests import AccountSubscribe
from solders.rpc.responses import AccountNotification
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from chain_client.chain.connection import Connection, Reading
from chain_client.chain.endpoint import Endpoint
from chain_client.chain.errors import RpcUnavailable

log = logging.getLogger(__name__)

QUIET_SECONDS = 15.0
POLL_SECONDS = 2.0
LOOPBACK_POLL_SECONDS = 0.1
FIRST_RECONNECT_PAUSE = 0.25
LONGEST_RECONNECT_PAUSE = 30.0
_HANDSHAKE_SECONDS = 10.0
_MAX_MESSAGE_BYTES = 1 << 20
_BACKLOG = 256
# websockets raises ImportError for a SOCKS proxy that it lacks the package for.
_FAILURES = (OSError, WebSocketException, ImportError, ValueError, RecursionError, SerdeJSONError)

# websockets logs the handshake, API key included. This logger is outside the hierarchy, and off.
_SILENT = logging.Logger("websocket")
_SILENT.disabled = True


class _Socket(Enum):
    UP = auto()
    DOWN = auto()


_Events = asyncio.Queue[Reading | _Socket]


async def watch(connection: Connection, address: Pubkey) -> AsyncGenerator[Reading, None]:
    """Readings of the account, for ever and through any outage. They may repeat, or come out of order."""
    endpoint = connection.endpoint
    poll_seconds = LOOPBACK_POLL_SECONDS if endpoint.is_loopback else POLL_SECONDS
    events: _Events = asyncio.Queue(_BACKLOG)
    listener = asyncio.create_task(_listen(endpoint, address, events))
    socket, outage = _Socket.DOWN, False
    latest: Reading | None = None
    event: Reading | _Socket | None = socket
    try:
        while True:
            if isinstance(event, Reading):
                latest = event
                yield event
            else:
                # The socket came up, went down or said nothing. In each case it may have missed a change.
                socket = event or socket
                try:
                    reading = await connection.read(address)
                except RpcUnavailable as error:
                    if not outage:
                        log.warning("%s (still trying)", error)
                    outage = True
                else:
                    quiet = event is None and socket is _Socket.UP and not outage and events.empty()
                    if quiet and latest and reading.account != latest.account:
                        log.info("the subscription missed a change; opening a new one")
                        await _stop(listener)
                        listener = asyncio.create_task(_listen(endpoint, address, events))
                        socket = _Socket.DOWN
                    latest, outage = reading, False
                    yield reading
            trusted = socket is _Socket.UP and not outage and latest and latest.account
            event = await _next(events, QUIET_SECONDS if trusted else poll_seconds)
    finally:
        await _stop(listener)


async def _next(events: _Events, seconds: float) -> Reading | _Socket | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await events.get()
    return None


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _listen(endpoint: Endpoint, address: Pubkey, events: _Events) -> None:
    clock = asyncio.get_running_loop().time
    pause = FIRST_RECONNECT_PAUSE
    while True:
        opened = clock()
        try:
            await _subscribe(endpoint, address, events)
        except _FAILURES as error:
            # The error's text can hold the URL.
            log.info("no subscription at %s (%s); polling meanwhile", endpoint, type(error).__name__)
        await events.put(_Socket.DOWN)
        if clock() - opened > LONGEST_RECONNECT_PAUSE:
            pause = FIRST_RECONNECT_PAUSE
        await asyncio.sleep(pause * random.uniform(0.75, 1.25))
        pause = min(2 * pause, LONGEST_RECONNECT_PAUSE)


async def _subscribe(endpoint: Endpoint, address: Pubkey, events: _Events) -> None:
    config = RpcAccountInfoConfig(UiAccountEncoding.Base64, commitment=CommitmentLevel.Confirmed)
    async with connect(
        endpoint.ws_url,
        proxy=None if endpoint.is_loopback else True,
        open_timeout=_HANDSHAKE_SECONDS,
        close_timeout=1,
        max_size=_MAX_MESSAGE_BYTES,
        logger=_SILENT,
    ) as socket:
        await socket.send(AccountSubscribe(address, config, id=1).to_json())
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            answer = json.loads(await socket.recv())
        if not isinstance(answer, dict) or "result" not in answer:
            raise ValueError("the subscription was refused")
        await events.put(_Socket.UP)
        async for message in socket:
            match json.loads(message):
                case {"method": "accountNotification", "params": params}:
                    result = AccountNotification.from_json(json.dumps(params)).result
                    await events.put(Reading(result.context.slot, _existing(result.value)))


def _existing(account: Account) -> Account | None:
    """A notification shows a closed account as an empty one."""
    return account if account.lamports else None
