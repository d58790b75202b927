"""One address's stored transactions: what has been listed, what has been read, and what is left to do."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from solders.hash import Hash
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.programs.coordinator.history import RunInstruction
from chain_client.chain.rpc.history import Listed
from chain_client.observe.dashboard.store import Store

_LONGEST_RETRY = 3600
# A closed run's account can be created again, as another run.
_OURS = "trail = ?1 AND slot >= (SELECT born FROM trails WHERE id = ?1)"


class Claim(NamedTuple):
    """A witness's metadata."""

    signer: str
    time: int | None
    step: int
    loss: float | None
    tokens_per_sec: float | None
    bandwidth_per_sec: float | None
    efficiency: float | None
    evals: str  # a JSON object


class Coverage(NamedTuple):
    listed: int
    unread: int
    missed: int  # of the unread, those that the RPC was asked for and did not give


class TxIndex:
    """Each change is one SQLite transaction, so an interruption at any point loses no work still to do."""

    def __init__(self, store: Store, genesis: Hash, address: Pubkey) -> None:
        self._store, self._id = store, store.trail_of(genesis, address)
        self.address = address

    def knows(self, signature: Signature) -> bool:
        query = "SELECT 1 FROM transactions WHERE trail = ? AND signature = ?"
        return bool(self._rows(query, bytes(signature)))

    def extend(self, page: Sequence[Listed], before: Signature | None) -> None:
        """A page has no holes, so only its oldest transaction can be an edge, and only if that one is new."""
        followed = [entry.signature for entry in page[:-1]] + ([] if before is None else [before])
        with self._store.transaction() as database:
            database.executemany(
                "INSERT OR IGNORE INTO transactions (trail, signature, slot, time, succeeded, unread, edge) "
                "VALUES (?1, ?2, ?3, ?4, ?5, ?5, 1)",
                [(self._id, bytes(e.signature), e.slot, e.time, e.succeeded) for e in page],
            )
            database.executemany(
                "UPDATE transactions SET edge = 0 WHERE trail = ? AND signature = ? AND edge",
                [(self._id, bytes(signature)) for signature in followed],
            )

    def edges(self) -> list[Signature]:
        """Newest first. Nothing before a run's creation is wanted."""
        found = self._rows(
            "SELECT signature FROM transactions WHERE edge AND trail = ?1 "
            "AND slot > (SELECT born FROM trails WHERE id = ?1) ORDER BY slot DESC"
        )
        return [Signature(signature) for (signature,) in found]

    def unread(self, most: int) -> list[Signature]:
        """Newest first."""
        query = f"SELECT signature FROM transactions WHERE unread AND {_OURS} AND retry_at <= ?2"
        found = self._rows(f"{query} ORDER BY slot DESC LIMIT ?3", time.time(), most)
        return [Signature(signature) for (signature,) in found]

    def postpone(self, signature: Signature) -> None:
        """For twice as long each time. A node may lack what another has just listed."""
        self._rows(
            "UPDATE transactions SET misses = misses + 1, retry_at = ?3 + min(1 << min(misses, 20), ?4) "
            "WHERE trail = ?1 AND signature = ?2",
            *(bytes(signature), time.time(), _LONGEST_RETRY),
        )

    def record(
        self, signature: Signature, act: RunInstruction | None = None, depositors: Iterable[Pubkey] = ()
    ) -> None:
        with self._store.transaction() as database:
            query = "SELECT id, slot FROM transactions WHERE trail = ? AND signature = ?"
            row, slot = database.execute(query, (self._id, bytes(signature))).fetchone()
            database.execute(
                "UPDATE transactions SET unread = 0, instruction = ?, signer = ? WHERE id = ?",
                (act and act.instruction, act and str(act.signer), row),
            )
            if act and act.creates:
                database.execute("UPDATE trails SET born = max(born, ?) WHERE id = ?", (slot, self._id))
            if act and (said := act.metadata):
                figures = said.loss, said.tokens_per_sec, said.bandwidth_per_sec, said.efficiency
                evals = {name: value for name, value in said.evals if math.isfinite(value)}
                database.execute(
                    "INSERT OR IGNORE INTO witnesses VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (row, said.step, *(f if math.isfinite(f) else None for f in figures), json.dumps(evals)),
                )
            wallets = [(self._id, str(wallet)) for wallet in depositors]
            database.executemany("INSERT OR IGNORE INTO depositors VALUES (?, ?)", wallets)

    def coverage(self) -> Coverage:
        ((listed,),) = self._rows(f"SELECT count(*) FROM transactions WHERE {_OURS}")
        query = f"SELECT count(*), count(nullif(misses, 0)) FROM transactions WHERE unread AND {_OURS}"
        return Coverage(listed, *self._rows(query)[0])

    def count_since(self, slot: int) -> int:
        return int(self._rows("SELECT count(*) FROM transactions WHERE trail = ? AND slot > ?", slot)[0][0])

    def recent(self, most: int) -> list[dict[str, Any]]:
        found = self._rows(
            "SELECT signature, slot, time, succeeded, instruction, signer, step FROM transactions "
            f"LEFT JOIN witnesses USING (id) WHERE {_OURS} AND NOT unread ORDER BY slot DESC, id LIMIT ?2",
            most,
        )
        return [
            {"signature": str(Signature(signature)), "slot": slot, "time": when, "succeeded": bool(succeeded)}
            | {"instruction": instruction, "signer": signer, "step": step}
            for signature, slot, when, succeeded, instruction, signer, step in found
        ]

    def claims(self) -> list[Claim]:
        """Oldest first."""
        query = f"SELECT {', '.join(Claim._fields)} FROM transactions JOIN witnesses USING (id)"
        return list(map(Claim._make, self._rows(f"{query} WHERE {_OURS} ORDER BY slot")))

    def depositors(self) -> list[Pubkey]:
        found = self._rows("SELECT wallet FROM depositors WHERE trail = ?")
        return [Pubkey.from_string(wallet) for (wallet,) in found]

    def _rows(self, statement: str, *values: object) -> list[Any]:
        return self._store.rows(statement, self._id, *values)
