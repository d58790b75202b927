"""The methods that read landed transactions."""

from itertools import islice, takewhile
from typing import Annotated, Any, Literal

from pydantic import Field
from solders.message import MessageV0
from solders.transaction import VersionedTransaction

from localnet.embedded.bank import Bank, status
from localnet.embedded.history import TransactionRecord
from localnet.rpc.encoding import encode_transaction, in_context
from localnet.rpc.params import U64, Address, Config, Methods, TransactionId
from localnet.rpc.protocol import Code, RpcError

methods = Methods()
_FEE_SLOTS = 150

TransactionEncoding = Literal["json", "jsonParsed", "base64", "base58", "binary"]


class PageConfig(Config):
    limit: Annotated[int, Field(strict=True, ge=1, le=1000)] = 1000
    before: TransactionId | None = None
    until: TransactionId | None = None


class TransactionConfig(Config):
    encoding: TransactionEncoding = "json"
    max_supported_transaction_version: U64 | None = None


@methods.add
def get_signature_statuses(
    bank: Bank, signatures: Annotated[list[TransactionId], Field(max_length=256)], config: Config = Config()
) -> Any:
    records = map(bank.history.get, signatures)
    return in_context(bank, config, [record and _status(record) for record in records])


@methods.add
def get_signatures_for_address(bank: Bank, address: Address, config: PageConfig = PageConfig()) -> Any:
    config.check(bank)
    records = bank.history.newest_first()
    if config.before is not None:
        before = bank.history.get(config.before)
        records = (record for record in records if before and record.slot < before.slot)
    if config.until is not None and (until := bank.history.get(config.until)):
        records = takewhile(lambda record: record.slot > until.slot, records)
    return [
        {
            "signature": str(record.signature),
            "slot": record.slot,
            "err": record.err,
            "memo": None,
            "blockTime": record.timestamp,
            "confirmationStatus": "finalized",
        }
        for record in islice((record for record in records if record.mentions(address)), config.limit)
    ]


@methods.add
def get_transaction(
    bank: Bank, signature: TransactionId, config: TransactionConfig | TransactionEncoding = "json"
) -> Any:
    if isinstance(config, str):
        config = TransactionConfig(encoding=config)
    record = bank.history.get(signature)
    if record is None:
        return None
    is_v0 = isinstance(VersionedTransaction.from_bytes(record.transaction).message, MessageV0)
    encoded = encode_transaction(record, config.encoding)
    if config.max_supported_transaction_version is not None:
        return encoded | {"version": 0 if is_v0 else "legacy"}
    if is_v0:
        raise RpcError(
            Code.UNSUPPORTED_TRANSACTION_VERSION,
            "Transaction version (0) is not supported by the requesting client. Please try the request "
            'again with the following configuration parameter: "maxSupportedTransactionVersion": 0',
        )
    return encoded


@methods.add
def get_recent_prioritization_fees(
    bank: Bank, addresses: Annotated[tuple[Address, ...], Field(max_length=128)] = ()
) -> Any:
    last = bank.timeline.slot
    slots = range(max(1, last - _FEE_SLOTS + 1), last + 1)
    paid = {
        record.slot: record.unit_price
        for record in takewhile(lambda record: record.slot in slots, bank.history.newest_first())
        if not addresses or any(map(record.mentions, addresses))
    }
    return [{"slot": slot, "prioritizationFee": paid.get(slot, 0)} for slot in slots]


def _status(record: TransactionRecord) -> dict[str, Any]:
    return {
        "slot": record.slot,
        "confirmations": None,
        "err": record.err,
        "status": status(record.err),
        "confirmationStatus": "finalized",
    }
