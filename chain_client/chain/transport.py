"""The one place where an HTTP request is made: timeouts, a size limit, retries and safe messages."""

import asyncio
import itertools
import json
import logging
import random
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, cast

import httpx
from solana.rpc.async_api import AsyncClient
from solana.rpc.commitment import Confirmed
from solders.errors import SerdeJSONError
from solders.rpc.requests import Body

from chain_client.chain.endpoint import Endpoint
from chain_client.chain.errors import RpcRefusal, RpcUnavailable
from chain_client.text import printable

TIMEOUT = 10.0
MAX_REPLY_BYTES = 16 << 20
RETRY_PAUSES = (0.25, 1.0)
LONGEST_RETRY_AFTER = 10.0

# Internal error, node behind, slot not reached yet, and the codes that providers use for a rate limit.
_PASSING_CODES = (-32603, -32005, -32016, -32429, 429)

# httpx logs each request's whole URL, API key included. Drop those lines for our requests only.
_requesting = ContextVar("requesting", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _requesting.get())


class _Passing(Exception):
    """A failure worth another try."""

    def __init__(self, error: RpcUnavailable, retry_after: float = 0.0) -> None:
        self.error = error
        self.retry_after = retry_after


class Client(AsyncClient):
    def __init__(self, endpoint: Endpoint) -> None:
        # Skips AsyncClient's own constructor, which would only open an HTTP session for us to discard.
        super(AsyncClient, self).__init__(Confirmed)
        self._provider = cast(Any, _Transport(endpoint))

    async def call(self, method: str, params: Sequence[Any]) -> Any:
        return await cast(_Transport, self._provider).request({"method": method, "params": params}, None)


class _Transport:
    """Stands in for solana-py's HTTP provider. Every failure is an `RpcUnavailable`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._ids = itertools.count(1)
        try:
            # A proxy named in the environment cannot reach this machine's loopback.
            self._http = httpx.AsyncClient(timeout=None, trust_env=not endpoint.is_loopback)
        except (ImportError, OSError, ValueError, httpx.InvalidURL):
            raise RpcUnavailable(
                "the environment's proxy or certificates cannot be used; check HTTPS_PROXY, ALL_PROXY "
                "(SOCKS needs `pip install socksio`) and SSL_CERT_FILE"
            ) from None

    async def close(self) -> None:
        await self._http.aclose()

    async def make_request(self, body: Body, parser: Any) -> Any:
        return await self.request(json.loads(body.to_json()), parser)

    async def request(self, body: dict[str, Any], parser: Any) -> Any:
        pauses = iter(() if body["method"] == "sendTransaction" else RETRY_PAUSES)
        while True:
            body |= {"jsonrpc": "2.0", "id": next(self._ids)}
            try:
                return self._parse(await self._post(json.dumps(body)), body["id"], parser)
            except _Passing as failure:
                if (pause := next(pauses, None)) is None:
                    raise failure.error from None
                await asyncio.sleep(max(failure.retry_after, pause * random.uniform(0.75, 1.25)))

    async def _post(self, request: str) -> bytes:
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
                        raise self._failure(f"sent a reply of over {MAX_REPLY_BYTES >> 20} MiB")
                return bytes(content)
        except TimeoutError:
            raise _Passing(self._failure(f"did not answer within {TIMEOUT:g} s")) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = self._quote(str(error) or type(error).__name__)
            remedy = "check --rpc and your network"
            if self._endpoint.is_loopback:
                remedy = "start a local network with `chain-client localnet`, or name a cluster with --rpc"
            raise _Passing(self._failure(f"cannot be reached ({cause})", remedy)) from None
        finally:
            _requesting.reset(mark)

    def _check_status(self, reply: httpx.Response) -> None:
        status = reply.status_code
        if status == 429:
            asked = reply.headers.get("Retry-After", "")
            wait = min(float(asked), LONGEST_RETRY_AFTER) if asked.isdecimal() else 0.0
            raise _Passing(self._failure("is limiting our requests", "wait, or use another --rpc"), wait)
        if status in (401, 403):
            raise self._failure(f"denied access (HTTP {status})", "check the API key in --rpc")
        if status != 200:
            error = self._failure(f"answered with HTTP {status}")
            raise _Passing(error) if status >= 500 or status == 408 else error

    def _parse(self, content: bytes, request_id: int, parser: Any) -> Any:
        try:
            text = content.decode()
            reply = json.loads(text)
            if reply.get("id") not in (request_id, None):
                raise _Passing(self._failure("answered another request"))
            # solders panics on error codes that it does not know, so it only sees results.
            if (error := reply.get("error")) is not None:
                raise self._refusal(error if isinstance(error, dict) else {"message": error})
            if parser is None:
                return reply["result"]
            if isinstance(parsed := parser.from_json(text), parser):
                return parsed
        except (ValueError, KeyError, AttributeError, RecursionError, SerdeJSONError):
            pass
        raise _Passing(self._failure("did not answer as a Solana RPC does"))

    def _refusal(self, error: dict[str, Any]) -> Exception:
        code = error["code"] if isinstance(error.get("code"), int) else None
        cause = f"the RPC at {self._endpoint} refused a request ({self._quote(str(error.get('message')))})"
        refusal = RpcRefusal(cause, code, error.get("data"))
        return _Passing(refusal) if code in _PASSING_CODES else refusal

    def _quote(self, text: str) -> str:
        return printable(self._endpoint.redact(text), 200)

    def _failure(self, what: str, remedy: str = "check --rpc, or try again later") -> RpcUnavailable:
        return RpcUnavailable(f"the RPC at {self._endpoint} {what}; {remedy}")
