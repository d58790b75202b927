"""A cluster's mining pools, and the depositors of those that someone looks at."""

from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.programs.mining_pool.depositors import Ranking, rank
from chain_client.chain.programs.mining_pool.state import Pool, PoolNotFound, list_pools
from chain_client.chain.programs.mining_pool.summary import position, summarise
from chain_client.chain.rpc.history import Landed
from chain_client.observe.dashboard.backfill import Backfill
from chain_client.observe.dashboard.cluster import Cluster
from chain_client.observe.dashboard.documents import Document
from chain_client.observe.dashboard.tx_index import TxIndex


class Pools:
    """Each method gives its document's contents, with `trouble` if they may be out of date."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listing = cluster.feed(lambda: list_pools(cluster.connection), cluster.pace.survey_seconds)
        self._searches: dict[int, _Search] = {}

    async def listing(self) -> Document:
        return {"pools": list(map(_summary, await self._listing.look())), "trouble": self._listing.trouble}

    async def pool(self, index: int) -> Document:
        pool = next((pool for pool in await self._listing.look() if pool.index == index), None)
        if pool is None:
            raise PoolNotFound(f"there is no pool {index} at {self._cluster.connection.endpoint}")
        if index not in self._searches:
            self._searches[index] = _Search(self._cluster, pool)
        search = self._searches[index]
        search.pool = pool
        ranking = await search.feed.look()
        if unranked := ranking.unranked(pool):
            search.backfill.want()
        else:
            search.backfill.rest()
        found = {
            "depositors": [_plain(position(pool, lender)) for lender in ranking.lenders],
            "unranked": _plain(pool.vault.mint.tokens(unranked)),
            "status": search.status() if unranked else "complete",
        }
        trouble = (
            self._listing.trouble or search.feed.trouble or (search.backfill.trouble if unranked else None)
        )
        return {"pool": _summary(pool) | found, "trouble": trouble}


class _Search:
    """The vault's history names the depositors, and their own accounts give every figure."""

    def __init__(self, cluster: Cluster, pool: Pool) -> None:
        self.pool = pool
        self._trail = TxIndex(cluster.store, cluster.genesis, pool.vault.address)
        self._ranked: tuple[object, Ranking] = (None, Ranking([], None))
        self.backfill = Backfill(cluster, self._trail, self._record)
        self.feed = cluster.feed(self._rank, 2 * cluster.pace.run_seconds)

    def status(self) -> str:
        return self.backfill.status() if self._ranked[0] == self._basis() else "loading"

    def _basis(self) -> object:
        """While this stays the same, so does every depositor's account."""
        return self.pool.deposited, self.pool.claimed, len(self._trail.depositors())

    def _record(self, signature: Signature, landed: Landed) -> None:
        keys = set(landed.keys)
        self._trail.record(
            signature, depositors=[key for key in keys if self.pool.lender_address(key) in keys]
        )

    async def _rank(self) -> Ranking:
        if self._ranked[0] != (basis := self._basis()):
            self._ranked = basis, await rank(self.pool, most_transactions=0, known=self._trail.depositors())
        return self._ranked[1]


def _summary(pool: Pool) -> Document:
    return {**_plain(summarise(pool)), "index": str(pool.index)}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, Pubkey) else value
