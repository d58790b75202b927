"""The node's transactions, and what each kind of refusal means for it."""

import asyncio
import time
from collections.abc import Collection

from solders.instruction import Instruction
from solders.pubkey import Pubkey

from chain_client.chain.coordinator import Run
from chain_client.chain.errors import InsufficientFunds, ProgramError, RpcUnavailable, TransactionExpired
from chain_client.chain.sender import Sender
from chain_client.node import events
from chain_client.protocol.committee import Committee
from chain_client.protocol.duties import Accuse
from chain_client.protocol.state import NodeIdentity, Witness, WitnessMetadata

_RETRY_SECONDS = 1.0
_SECONDS_BETWEEN_COMPLAINTS = 30.0
# The run moved on between our decision and the transaction.
_OVERTAKEN = ("CoordinatorErrorHalted", "CoordinatorErrorInvalidRunState")


class Postman:
    """Each call tries until the chain has answered, so cancel it when it is no longer wanted."""

    def __init__(self, run: Run, sender: Sender, authorization: Pubkey, report: events.Report) -> None:
        self._run, self._sender, self._authorization, self._report = run, sender, authorization, report
        self._wallet = sender.payer.pubkey()
        self._complained: dict[str, float] = {}

    async def join(self, identity: NodeIdentity) -> None:
        """Raises what keeps this wallet out."""
        while True:
            try:
                signature = await self._sender.send([self._run.join(identity, self._authorization)])
            except (RpcUnavailable, TransactionExpired) as error:
                await self._wait_out("join", error)
            else:
                return self._report(events.Joined(str(signature)))

    async def tick(self) -> None:
        await self._post("tick", self._run.tick(self._wallet), _OVERTAKEN)

    async def warmup_witness(self, witness: Witness) -> None:
        # Anyone on the roster can make these fail, and the timeout ends Warmup all the same.
        excusable = (*_OVERTAKEN, "CoordinatorErrorDuplicateWitness", "CoordinatorErrorWitnessesFull", None)
        await self._post("warm-up witness", self._run.warmup_witness(self._wallet, witness), excusable)

    async def witness(self, witness: Witness, metadata: WitnessMetadata) -> bool:
        excusable = (*_OVERTAKEN, "CoordinatorErrorDuplicateWitness", "CoordinatorErrorInvalidWitness")
        return await self._post("witness", self._run.witness(self._wallet, witness, metadata), excusable)

    async def accuse(self, duty: Accuse) -> bool:
        check = self._run.health_check(
            self._wallet, duty.client, Committee.Trainer, duty.position, duty.index
        )
        excusable = (
            *_OVERTAKEN,
            "CoordinatorErrorInvalidHealthCheck",
            "CoordinatorErrorInvalidCommitteeProof",
        )
        return await self._post("health check", check, excusable)

    async def _post(self, what: str, instruction: Instruction, excusable: Collection[str | None]) -> bool:
        while True:
            try:
                await self._sender.send([instruction])
            except ProgramError as error:
                if error.name not in excusable:
                    self._complain(what, error)
                return False
            except (RpcUnavailable, TransactionExpired, InsufficientFunds) as error:
                await self._wait_out(what, error)
            else:
                return True

    async def _wait_out(self, what: str, error: Exception) -> None:
        self._complain(what, error)
        await asyncio.sleep(_RETRY_SECONDS)

    def _complain(self, what: str, error: Exception) -> None:
        now = time.monotonic()
        if what not in self._complained or now - self._complained[what] > _SECONDS_BETWEEN_COMPLAINTS:
            self._complained[what] = now
            self._report(events.Trouble(f"a {what} did not land: {error}"))
