"""The node's transactions, and what each kind of refusal means for it."""

import asyncio
import time
from collections.abc import Collection

from solders.instruction import Instruction
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.errors import InsufficientFunds, ProgramError, RpcUnavailable, TransactionExpired
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.tx.sender import Sender
from chain_client.node import events
from chain_client.protocol.committee import Committee
from chain_client.protocol.duties import SendHealthCheck
from chain_client.protocol.model import CheckpointLocation
from chain_client.protocol.state import NodeIdentity, Witness, WitnessMetadata

_RETRY_SECONDS = 1.0
_SLOW_SECONDS = 10.0
_UNHEALTHY_AFTER = 5
_SECONDS_BETWEEN_COMPLAINTS = 30.0
# The run moved on between our decision and the transaction.
_OVERTAKEN = ("CoordinatorErrorHalted", "CoordinatorErrorInvalidRunState")


class TxSubmitter:
    """Each call tries until the chain has answered, so cancel it when it is no longer wanted."""

    def __init__(self, run: Run, sender: Sender, authorization: Pubkey, report: events.Report) -> None:
        self._run, self._sender, self._authorization, self._report = run, sender, authorization, report
        self._wallet = sender.payer.pubkey()
        self._complained: dict[str, float] = {}
        self._failures = 0  # in a row

    async def join(self, identity: NodeIdentity) -> None:
        """Raises the program's refusal, if it keeps this wallet out."""
        signature = await self._land("join", self._run.join(identity, self._authorization))
        self._report(events.Joined(str(signature)))

    async def tick(self) -> None:
        await self._post("tick", self._run.tick(self._wallet), _OVERTAKEN)

    async def warmup_witness(self, witness: Witness) -> None:
        # Anyone on the roster can make these fail, and the timeout ends Warmup all the same.
        excusable = (*_OVERTAKEN, "CoordinatorErrorDuplicateWitness", "CoordinatorErrorWitnessesFull", None)
        await self._post("warm-up witness", self._run.warmup_witness(self._wallet, witness), excusable)

    async def witness(self, witness: Witness, metadata: WitnessMetadata) -> bool:
        excusable = (*_OVERTAKEN, "CoordinatorErrorDuplicateWitness", "CoordinatorErrorInvalidWitness")
        instruction = self._run.witness(self._wallet, witness, metadata)
        return await self._post("witness", instruction, excusable) is not None

    async def accuse(self, duty: SendHealthCheck) -> None:
        check = self._run.health_check(
            self._wallet, duty.client, Committee.Trainer, duty.position, duty.index
        )
        excusable = (
            *_OVERTAKEN,
            "CoordinatorErrorInvalidHealthCheck",
            "CoordinatorErrorInvalidCommitteeProof",
        )
        await self._post("health check", check, excusable)

    async def checkpoint(self, location: CheckpointLocation) -> Signature | None:
        return await self._post("checkpoint report", self._run.checkpoint(self._wallet, location), ())

    async def _post(
        self, what: str, instruction: Instruction, excusable: Collection[str | None]
    ) -> Signature | None:
        """None if the program refused it."""
        try:
            return await self._land(what, instruction)
        except ProgramError as error:
            if error.name not in excusable:
                self._failed(what, str(error))
            return None

    async def _land(self, what: str, instruction: Instruction) -> Signature:
        while True:
            began = time.monotonic()
            try:
                signature = await self._sender.send([instruction])
            except (RpcUnavailable, TransactionExpired, InsufficientFunds) as error:
                self._failed(what, str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            except asyncio.CancelledError:
                if time.monotonic() - began > _SLOW_SECONDS:
                    self._failed(what, "it was too slow; try a higher --priority-fee or another --rpc")
                raise
            else:
                if self._failures >= _UNHEALTHY_AFTER:
                    self._report(events.HealthChanged(True, f"a {what} has landed"))
                self._failures = 0
                return signature

    def _failed(self, what: str, reason: str) -> None:
        now = time.monotonic()
        if what not in self._complained or now - self._complained[what] > _SECONDS_BETWEEN_COMPLAINTS:
            self._complained[what] = now
            self._report(events.Trouble(f"a {what} did not land: {reason}"))
        self._failures += 1
        if self._failures == _UNHEALTHY_AFTER:
            self._report(events.HealthChanged(False, f"transactions keep failing: {reason}"))
