"""What was done to a run, and the witnesses that landed on it, read back from its transactions."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from solders.instruction import CompiledInstruction
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.programs.coordinator.metadata import decode_metadata
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.ids import Programs
from chain_client.chain.rpc.history import Landed, read_transaction, signature_pages
from chain_client.idl.program import DecodeError, Program
from chain_client.protocol.state import WitnessMetadata

_CONCURRENT_FETCHES = 4


@dataclass(frozen=True)
class RunInstruction:
    instruction: str  # the coordinator's or the treasurer's
    signer: Pubkey
    metadata: WitnessMetadata | None = None  # a witness's

    @property
    def creates(self) -> bool:
        return self.instruction in ("init_coordinator", "run_create")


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
                    act = (
                        run_instruction_in(landed, run.connection.programs, run.account_address)
                        if landed
                        else None
                    )
                    if landed and act and act.metadata:
                        yield LandedWitness(landed.signature, act.signer, landed.slot, act.metadata)


def run_instruction_in(landed: Landed, programs: Programs, account: Pubkey) -> RunInstruction | None:
    """What a transaction did to the run at `account`, if anything. Anyone can merely mention an address."""
    acts = [
        act
        for instruction in landed.instructions
        for program in (programs.coordinator, programs.treasurer)
        if (act := _act(landed.keys, instruction, program, account))
    ]
    # A transaction has room for only one witness.
    return next((act for act in acts if act.metadata or act.creates), acts[0] if acts else None)


def _act(
    keys: list[Pubkey], instruction: CompiledInstruction, program: Program, account: Pubkey
) -> RunInstruction | None:
    with suppress(LookupError, DecodeError):
        name = program.instruction_name(instruction.data)
        if name and keys[instruction.program_id_index] == program.address:
            roles = (role["name"] for role in program.document.instructions[name]["accounts"])
            named = dict(zip(roles, (keys[index] for index in instruction.accounts), strict=False))
            if named["coordinator_account"] == account:
                fields = program.decode_arguments(instruction.data)["metadata"] if name == "witness" else None
                return RunInstruction(name, keys[instruction.accounts[0]], fields and decode_metadata(fields))
    return None
