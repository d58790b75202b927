"""The methods that describe the network, its slots and its blockhashes."""

import json
from typing import Any

from localnet import limits
from localnet.embedded.bank import Bank
from localnet.embedded.timeline import SLOTS_PER_EPOCH
from localnet.rpc.encoding import API_VERSION, in_context
from localnet.rpc.params import U64, Blockhash, Config, Methods
from localnet.rpc.protocol import Code, RpcError

methods = Methods()


@methods.add
def get_health(bank: Bank) -> str:
    return "ok"


@methods.add
def get_version(bank: Bank) -> Any:
    return {"solana-core": API_VERSION, "feature-set": 0}


@methods.add
def get_genesis_hash(bank: Bank) -> str:
    return str(bank.timeline.genesis_hash)


@methods.add
def get_identity(bank: Bank) -> Any:
    return {"identity": str(bank.faucet.pubkey())}


@methods.add
def get_slot(bank: Bank, config: Config = Config()) -> int:
    config.check(bank)
    return bank.timeline.slot


@methods.add
def get_block_height(bank: Bank, config: Config = Config()) -> int:
    config.check(bank)
    return bank.timeline.height


@methods.add
def get_transaction_count(bank: Bank, config: Config = Config()) -> int:
    config.check(bank)
    return bank.history.count


@methods.add
def get_first_available_block(bank: Bank) -> int:
    return bank.history.first_slot


@methods.add
def minimum_ledger_slot(bank: Bank) -> int:
    return bank.history.first_slot


@methods.add
def get_block_time(bank: Bank, slot: U64) -> int:
    timestamp = bank.timeline.time_of(slot)
    if timestamp is None:
        raise RpcError(Code.BLOCK_NOT_AVAILABLE, f"Block not available for slot {slot}")
    return timestamp


@methods.add
def get_epoch_info(bank: Bank, config: Config = Config()) -> Any:
    config.check(bank)
    return {
        "absoluteSlot": bank.timeline.slot,
        "blockHeight": bank.timeline.height,
        "epoch": bank.timeline.epoch,
        "slotIndex": bank.timeline.slot % SLOTS_PER_EPOCH,
        "slotsInEpoch": SLOTS_PER_EPOCH,
        "transactionCount": bank.history.count,
    }


@methods.add
def get_epoch_schedule(bank: Bank) -> Any:
    return json.loads(bank.svm.get_epoch_schedule().to_json())


@methods.add
def get_latest_blockhash(bank: Bank, config: Config = Config()) -> Any:
    return in_context(bank, config, latest_blockhash(bank))


@methods.add
def is_blockhash_valid(bank: Bank, blockhash: Blockhash, config: Config = Config()) -> Any:
    return in_context(bank, config, bank.timeline.is_recent(blockhash))


def latest_blockhash(bank: Bank) -> dict[str, Any]:
    return {
        "blockhash": str(bank.timeline.blockhash),
        "lastValidBlockHeight": bank.timeline.height + limits.BLOCKHASH_LIFETIME,
    }
