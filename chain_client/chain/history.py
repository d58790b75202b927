"""The witnesses that landed on a run, read back from its transactions."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.coordinator import Run
from chain_client.chain.metadata import decode_metadata
from chain_client.chain.transactions import Landed, read_transaction, signature_pages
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
    async with aclosing(signature_pages(run.connection, run.account_address, page_size, until)) as pages:
        async for page in pages:
            succeeded = [entry.signature for entry in page if entry.succeeded]
            for start in range(0, len(succeeded), _CONCURRENT_FETCHES):
                some = succeeded[start : start + _CONCURRENT_FETCHES]
                fetches = [read_transaction(run.connection, signature) for signature in some]
                for landed in await asyncio.gather(*fetches, return_exceptions=True):
                    if isinstance(landed, BaseException):
                        raise landed
                    for witness in _witnesses_in(landed, run) if landed else ():
                        yield witness


def _witnesses_in(landed: Landed, run: Run) -> Iterator[LandedWitness]:
    keys = landed.keys
    for instruction in reversed(landed.instructions):
        if run.program.instruction_name(instruction.data) != "witness":
            continue
        try:
            signer, _, account = (keys[instruction.accounts[place]] for place in range(3))
            if (keys[instruction.program_id_index], account) != (run.program.address, run.account_address):
                continue
            metadata = decode_metadata(run.program.decode_arguments(instruction.data)["metadata"])
        except (IndexError, DecodeError):
            continue
        yield LandedWitness(landed.signature, signer, landed.slot, metadata)
