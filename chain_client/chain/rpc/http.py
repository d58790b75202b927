"""The one place where an HTTP request is made: a timeout, a size limit and safe messages."""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from solders.errors import SerdeJSONError
from solders.hash import ParseHashError

from chain_client.chain.errors import RpcRejected, RpcUnavailable
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.text import printable

TIMEOUT = 10.0
MAX_REPLY_BYTES = 16 << 20
_LONGEST_RETRY_AFTER = 600.0
# No cap on connections, so that one lost to a timeout can never starve later requests.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)

# Internal error, node behind, slot not reached yet, and the codes that providers use for a rate limit.
_PASSING_CODES = (-32603, -32005, -32016, -32429, 429)

# Turns a reply's result into what the caller wants, and raises one of `_MALFORMED` if it cannot.
Parser = Callable[[Any], Any]
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    SerdeJSONError,
    ParseHashError,
)

# httpx logs each request's whole URL, API key included. Drop those lines for our requests only.
_requesting = ContextVar("requesting", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _requesting.get())


class HttpError(Exception):
    """The endpoint failed, where another might not. A `lasting` fault is not worth a second try there."""

    def __init__(self, error: RpcUnavailable, *, lasting: bool = False, retry_after: float = 0.0) -> None:
        self.error = error
        self.lasting = lasting
        self.retry_after = retry_after


class HttpClient:
    """One endpoint. Raises a `HttpError`, or an `RpcRejected` if the request itself was refused."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        # A status does not name its transaction, so a proxy's copy of another client's reply must not fit.
        self._ids = itertools.count(secrets.randbelow(2**30))
        self._in_flight: set[asyncio.Task[bytes]] = set()
        # Plain HTTP on loopback meets no certificate, so it is spared the time that they take to load.
        certified = not (endpoint.is_loopback and endpoint.http_url.startswith("http:"))
        try:
            # A proxy named in the environment cannot reach this machine's loopback.
            self._http = httpx.AsyncClient(
                timeout=None, trust_env=not endpoint.is_loopback, verify=certified, limits=_LIMITS
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL):
            raise RpcUnavailable(
                "the environment's proxy or certificates cannot be used; check HTTPS_PROXY, ALL_PROXY "
                "(SOCKS needs `pip install socksio`) and SSL_CERT_FILE"
            ) from None

    async def close(self) -> None:
        for task in self._in_flight:
            task.cancel()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await self._http.aclose()

    async def ask(self, body: dict[str, Any], parser: Parser | None = None) -> tuple[Any, int | None]:
        """The reply's result, through `parser` if there is one, and its slot if it has one."""
        request_id = next(self._ids)
        content = await self._post(json.dumps(body | {"jsonrpc": "2.0", "id": request_id}))
        with suppress(*_MALFORMED):
            reply = json.loads(content.decode())
            # solders panics on error codes that it does not know, so it only sees results.
            if (error := reply.get("error")) is not None and reply.get("id") in (request_id, None):
                raise self._refusal(error if isinstance(error, dict) else {"message": error})
            if reply["id"] != request_id:
                raise HttpError(self.failure("answered another request"))
            result = reply["result"]
            return parser(result) if parser else result, _slot_of(result)
        raise HttpError(self.failure("did not answer as a Solana RPC does"))

    def failure(self, what: str, remedy: str = "check --rpc, or try again later") -> RpcUnavailable:
        return RpcUnavailable(f"the RPC at {self._endpoint} {what}; {remedy}")

    async def _post(self, request: str) -> bytes:
        # httpx leaks the connection of a request that is cancelled at the wrong moment, and the node cancels
        # some in every round. So a request runs to its end, whether or not its caller stays.
        def forget(task: asyncio.Task[bytes]) -> None:
            self._in_flight.discard(task)
            if not task.cancelled():
                task.exception()

        task = asyncio.create_task(self._round_trip(request))
        self._in_flight.add(task)
        task.add_done_callback(forget)
        return await asyncio.shield(task)

    async def _round_trip(self, request: str) -> bytes:
        mark = _requesting.set(True)
        headers = {"Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                self._http.stream("POST", self._endpoint.http_url, content=request, headers=headers) as reply,
            ):
                self._check_status(reply)
                content = bytearray()
                async for chunk in reply.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        too_long = self.failure(f"sent a reply of over {MAX_REPLY_BYTES >> 20} MiB")
                        raise HttpError(too_long, lasting=True)
                return bytes(content)
        except TimeoutError:
            raise HttpError(self.failure(f"did not answer within {TIMEOUT:g} s")) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = self._quote(str(error) or type(error).__name__)
            remedy = "check --rpc and your network"
            if self._endpoint.is_loopback:
                remedy = "start a local network with `chain-client localnet`, or name a cluster with --rpc"
            raise HttpError(self.failure(f"cannot be reached ({cause})", remedy)) from None
        finally:
            _requesting.reset(mark)

    def _check_status(self, reply: httpx.Response) -> None:
        status, wait = reply.status_code, _seconds(reply.headers.get("Retry-After", ""))
        if status == 429:
            limited = self.failure("is limiting our requests", "wait, or use another --rpc")
            raise HttpError(limited, retry_after=wait)
        if status in (401, 403):
            denied = self.failure(f"denied access (HTTP {status})", "check the API key in --rpc")
            raise HttpError(denied, lasting=True)
        if status != 200:
            lasting = status < 500 and status != 408
            raise HttpError(self.failure(f"answered with HTTP {status}"), lasting=lasting, retry_after=wait)

    def _refusal(self, error: dict[str, Any]) -> Exception:
        code = error["code"] if isinstance(error.get("code"), int) else None
        cause = f"the RPC at {self._endpoint} refused a request ({self._quote(str(error.get('message')))})"
        refusal = RpcRejected(cause, error.get("data"))
        return HttpError(refusal) if code in _PASSING_CODES else refusal

    def _quote(self, text: str) -> str:
        return printable(self._endpoint.redact(text), 200)


def _slot_of(result: Any) -> int | None:
    match result:
        case {"context": {"slot": int(slot)}}:
            return slot
    return None


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0
