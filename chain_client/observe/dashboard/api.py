"""The JSON routes. Each reply names the `cluster`, and has `trouble` when it may be out of date."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

from aiohttp import web
from solders.pubkey import Pubkey

from chain_client.chain.errors import RunNotFound
from chain_client.chain.programs.mining_pool.state import PoolNotFound
from chain_client.chain.rpc.connection import Connection
from chain_client.concurrency import Tasks
from chain_client.errors import UserError
from chain_client.observe.dashboard.cluster import LOCAL, REMOTE, Cluster
from chain_client.observe.dashboard.documents import Document
from chain_client.observe.dashboard.polling import Feed
from chain_client.observe.dashboard.pools import Pools
from chain_client.observe.dashboard.runs import Runs
from chain_client.observe.dashboard.store import Store

Query = Mapping[str, str]


class _BadQuery(UserError):
    """The request's own fault."""


class _Scene(NamedTuple):
    """All that is known of one cluster. It is dropped whole when the RPC turns out to serve another."""

    cluster: Cluster
    runs: Runs
    pools: Pools


Answer = Callable[[_Scene, Query], Awaitable[Document]]

ROUTES: dict[str, Answer] = {
    "/api/runs": lambda scene, _: scene.runs.listing(),
    "/api/run": lambda scene, query: scene.runs.run(*_which_run(query)),
    "/api/history": lambda scene, query: scene.runs.history(*_which_run(query)),
    "/api/pools": lambda scene, _: scene.pools.listing(),
    "/api/pool": lambda scene, query: scene.pools.pool(_which_pool(query)),
}


class Api:
    def __init__(
        self, connection: Connection, store: Store, tasks: Tasks, history_rate: float | None
    ) -> None:
        self._connection = connection
        self._new_cluster = partial(Cluster, connection, store, tasks, history_rate=history_rate)
        self._scene: _Scene | None = None
        self._feed = Feed(tasks, self._identify, (LOCAL if connection.is_loopback else REMOTE).survey_seconds)

    def routes(self) -> list[web.RouteDef]:
        return [web.get(path, partial(self._reply, answer)) for path, answer in ROUTES.items()]

    async def _identify(self) -> _Scene:
        genesis = await self._connection.genesis_hash()
        if self._scene is None or self._scene.cluster.genesis != genesis:
            cluster = self._new_cluster(genesis, await self._connection.cluster_name())
            self._scene = _Scene(cluster, Runs(cluster), Pools(cluster))
        return self._scene

    async def _reply(self, answer: Answer, request: web.Request) -> web.Response:
        document: Document = {"cluster": None}
        status = 200
        try:
            scene = await self._feed.look()
            document["cluster"] = await scene.cluster.document()
            document |= await answer(scene, request.query)
        except UserError as error:
            missing = isinstance(error, RunNotFound | PoolNotFound)
            status = 400 if isinstance(error, _BadQuery) else 404 if missing else 503
            document["trouble"] = str(error)
        response = web.json_response(document, status=status, dumps=partial(json.dumps, allow_nan=False))
        response.enable_compression()
        return response


def _which_run(query: Query) -> tuple[str, Pubkey | None]:
    try:
        return query["id"], Pubkey.from_string(query["account"]) if "account" in query else None
    except (KeyError, ValueError):
        raise _BadQuery("give ?id= a run's id, and optionally &account= its address") from None


def _which_pool(query: Query) -> int:
    index = query.get("index", "")
    if not (index.isascii() and index.isdecimal() and len(index) <= 20):
        raise _BadQuery("give ?index= a pool's index, in digits")
    return int(index)
