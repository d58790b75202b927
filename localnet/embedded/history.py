"""The transactions that landed most recently."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from solders.pubkey import Pubkey
from solders.signature import Signature

from localnet import limits
from localnet.embedded.runtime import TxError


@dataclass(frozen=True, slots=True)
class TransactionRecord:
    signature: Signature
    slot: int
    timestamp: int
    err: TxError | None
    unit_price: int
    # Serialized, so that their size is small and known.
    keys: bytes
    transaction: bytes
    meta: bytes

    @property
    def size(self) -> int:
        return len(self.keys) + len(self.transaction) + len(self.meta)

    def mentions(self, address: Pubkey) -> bool:
        key = bytes(address)
        found = self.keys.find(key)
        while found > 0 and found % len(key):
            found = self.keys.find(key, found + 1)
        return found >= 0


class TransactionHistory:
    def __init__(self) -> None:
        self.count = 0
        self.first_slot = 0
        self._records: OrderedDict[Signature, TransactionRecord] = OrderedDict()
        self._bytes = 0

    def add(self, record: TransactionRecord) -> None:
        self.count += 1
        self._records[record.signature] = record
        self._bytes += record.size
        while len(self._records) > limits.HISTORY_TRANSACTIONS or self._bytes > limits.HISTORY_BYTES:
            _, oldest = self._records.popitem(last=False)
            self._bytes -= oldest.size
            self.first_slot = oldest.slot + 1

    def get(self, signature: Signature) -> TransactionRecord | None:
        return self._records.get(signature)

    def newest_first(self) -> Iterator[TransactionRecord]:
        return reversed(self._records.values())
