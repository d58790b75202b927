"""The witnesses that landed on a run, read back from its transactions."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import VersionedTransaction
from solders.transaction_status import EncodedConfirmedTransactionWithStatusMeta

from chain_client.chain.coordinator import Run
from chain_client.chain.metadata import decode_metadata
from chain_client.protocol.state import WitnessMetadata
from idl.program import DecodeError

_CONCURRENT_FETCHES = 4


@dataclass(frozen=True)
class LandedWitness:
    signature: Signature
    signer: Pubkey
    slot: int
    metadata: WitnessMetadata


async def witnesses(
    run: Run, until: Signature | None = None, page_size: int = 1000
) -> AsyncGenerator[LandedWitness, None]:
    """Newest first, back to `until` (exclusive) or as far as the RPC remembers. One request a transaction.

    A witness sent through another program is not seen. The metadata is whatever its signer claimed.
    """
    rpc = run.connection.rpc
    before: Signature | None = None
    while True:
        page = (await rpc.get_signatures_for_address(run.account_address, before, until, page_size)).value
        if not page or page[-1].signature == before:
            return
        before = page[-1].signature
        succeeded = [entry.signature for entry in page if entry.err is None]
        for start in range(0, len(succeeded), _CONCURRENT_FETCHES):
            fetches = [
                rpc.get_transaction(signature, "base64", max_supported_transaction_version=0)
                for signature in succeeded[start : start + _CONCURRENT_FETCHES]
            ]
            for reply in await asyncio.gather(*fetches, return_exceptions=True):
                if isinstance(reply, BaseException):
                    raise reply
                for witness in _witnesses_in(reply.value, run) if reply.value else ():
                    yield witness


def _witnesses_in(landed: EncodedConfirmedTransactionWithStatusMeta, run: Run) -> Iterator[LandedWitness]:
    transaction, meta = landed.transaction.transaction, landed.transaction.meta
    if not isinstance(transaction, VersionedTransaction):
        return
    keys = list(transaction.message.account_keys)
    if meta and (loaded := meta.loaded_addresses):
        keys += [*loaded.writable, *loaded.readonly]
    for instruction in reversed(transaction.message.instructions):
        if run.program.instruction_name(instruction.data) != "witness":
            continue
        try:
            signer, _, account = (keys[instruction.accounts[place]] for place in range(3))
            if (keys[instruction.program_id_index], account) != (run.program.address, run.account_address):
                continue
            metadata = decode_metadata(run.program.decode_arguments(instruction.data)["metadata"])
            signature = transaction.signatures[0]
        except (IndexError, DecodeError):
            continue
        yield LandedWitness(signature, signer, landed.slot, metadata)
