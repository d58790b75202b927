"""Taking in a peer's result. It is witnessed only if it passes every check here."""

import asyncio
from hashlib import sha256

from solders.pubkey import Pubkey

from chain_client.node import events
from chain_client.node.training.trainer import LocalTrainer
from chain_client.protocol.announcements import Announcement
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.lr_schedule import learning_rate
from chain_client.swarm.exchange import Exchange
from trainer.distro.payload import PayloadError, PayloadHeader, write_header
from trainer.errors import TrainerError


class ResultValidator:
    def __init__(self, epoch: Epoch, exchange: Exchange, bench: LocalTrainer, report: events.Report) -> None:
        self._epoch, self._exchange, self._bench, self._report = epoch, exchange, bench, report
        self._contents: dict[bytes, Announcement] = {}  # by the hash of a payload less its header

    async def publish(self, height: int, payload: bytes) -> None:
        """Our own result, which is remembered so that a copy of it is known for one."""
        header, content = await asyncio.to_thread(self._read, payload)
        announcement = self._exchange.publish(height, payload, header.commitment, header.trainer_nonce)
        self._contents[content] = announcement

    async def fetch(self, announcement: Announcement) -> bool:
        """Returns whether the result is now held."""
        claim, ledger = announcement.result, self._epoch.rounds.get(announcement.height)
        if claim is None or ledger is None:
            return False
        expected = ledger.step, ledger.batches[announcement.sender], claim.commitment
        try:
            if claim.size > self._bench.schema.max_size:
                raise PayloadError(f"{claim.size} bytes are more than a result for this model can take")
            payload = await self._exchange.download(announcement)
            header, content = await asyncio.to_thread(self._read, payload)
            if (header.step, header.batch, header.commitment) != expected:
                raise PayloadError("it is not for the step, batch and commitment that were announced")
        except PayloadError as error:
            self._epoch.refused(announcement)
            self._refused(announcement, str(error))
            return False
        twin = self._contents.setdefault(content, announcement)
        if await self._is_copying(twin, announcement):
            self._refused(self._epoch.found_twins(twin, announcement), "it is a copy of another result")
        self._exchange.keep(announcement, payload, header.trainer_nonce)
        return True

    def forget_old_rounds(self) -> None:
        self._contents = {key: a for key, a in self._contents.items() if a.height in self._epoch.rounds}

    def _read(self, payload: bytes) -> tuple[PayloadHeader, bytes]:
        header = self._bench.schema.check(payload)
        start = len(write_header(header.step, header.trainer_nonce, header.batch))
        return header, sha256(memoryview(payload)[start:]).digest()

    async def _is_copying(self, *twins: Announcement) -> bool:
        """Honest results are alike too, when their data is, or when a rate of zero adds no gradient."""
        epoch = self._epoch
        ledgers = [epoch.rounds[twin.height] for twin in twins if twin.height in epoch.rounds]
        if len(ledgers) < len(twins) or not all(learning_rate(epoch.coordinator, r.step) for r in ledgers):
            return False
        one, other = (ledger.batches[twin.sender] for ledger, twin in zip(ledgers, twins, strict=True))
        try:
            return one != other and not await self._bench.same_samples(one, other)
        except TrainerError:  # if the data is at fault, our own batch will say so
            return False

    def _refused(self, announcement: Announcement, reason: str) -> None:
        step = self._epoch.step - (self._epoch.height - announcement.height)
        self._report(events.Refused(step, str(Pubkey(announcement.sender)), reason))
