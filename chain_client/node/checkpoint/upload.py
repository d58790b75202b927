"""Uploading the elected snapshots in the background, and telling the chain where they are."""

import asyncio
from dataclasses import dataclass

from chain_client.concurrency import background, in_daemon_thread, unless
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.checkpoint.manager import CheckpointManager
from chain_client.node.checkpoint.progress import reporting
from chain_client.node.checkpoint.store import Checkpoint
from chain_client.node.checkpoint.upload_backends import UploadBackend
from chain_client.node.onchain.transactions import TxSubmitter
from chain_client.node.status import RunStateCache
from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, origin_of
from chain_client.protocol.model import GcsCheckpoint, HubCheckpoint, location_of
from trainer.errors import TrainerError
from trainer.models.transfer import TransferCancelled

FIRST_PAUSE = 2.0  # seconds, doubled after each failure
_LONGEST_PAUSE = 300.0
_LAST_ATTEMPTS = 5  # once the run has finished
_LAST_REPORT_SECONDS = 120.0


@dataclass
class _Upload:
    snapshot: CheckpointId
    place: HubCheckpoint | GcsCheckpoint
    announced: bool = False


class Uploader:
    """Snapshots that are elected during an upload wait for it, and only the newest of them is sent."""

    def __init__(
        self,
        target: UploadBackend,
        custody: CheckpointManager,
        view: RunStateCache,
        postman: TxSubmitter,
        report: events.Report,
    ) -> None:
        self._target, self._custody, self._view = target, custody, view
        self._postman, self._report = postman, report
        self._uploaded: CheckpointId | None = None
        self._unreported: _Upload | None = None
        self._finishing = False
        self._failures: list[Exception] = []  # in a row

    async def check(self) -> None:
        await self._target.check()

    async def run(self) -> None:
        async with background(self._keep_reporting()):
            await self._keep_uploading()

    async def finish(self) -> None:
        """Wait, beside `run`, until the final snapshot is uploaded and, if it can be, reported."""
        final, changed = self._custody.elected, self._custody.changed
        assert final is not None
        self._finishing, self._failures = True, []
        changed.notify()
        await changed.until(lambda: not self._due() or len(self._failures) >= _LAST_ATTEMPTS)
        if self._due():
            raise UserError(
                f"the final model was not uploaded: {self._failures[-1]}. It is safe in {final.folder}; "
                "run this command again to upload it"
            )
        await self._view.changed.until(lambda: not self._is_reportable(), _LAST_REPORT_SECONDS)
        if upload := self._unreported:
            self._announce(upload, None)
            reason = self._obstacle(upload) or "the transaction did not land in time"
            self._report(events.Trouble(f"the chain does not name the final upload: {reason}"))

    def _due(self) -> Checkpoint | None:
        elected = self._custody.elected
        return elected if elected and elected.id != self._uploaded else None

    async def _keep_uploading(self) -> None:
        changed = self._custody.changed
        while True:
            while (snapshot := self._due()) is None:
                await changed.wait()
            try:
                place = await self._upload(snapshot)
            except TransferCancelled:
                continue
            except (UserError, TrainerError) as error:
                await self._back_off(snapshot.id, error)
                continue
            self._uploaded, self._failures = snapshot.id, []
            if self._unreported:
                self._announce(self._unreported, None)
            self._unreported = upload = _Upload(snapshot.id, place)
            if (reason := self._obstacle(upload)) and not self._finishing:
                self._announce(upload, None)
                self._report(events.Notice(f"the chain cannot be told of that upload yet: {reason}"))
            changed.notify()
            self._view.changed.notify()

    async def _upload(self, snapshot: Checkpoint) -> HubCheckpoint | GcsCheckpoint:
        store, show = self._custody.store, reporting("upload", self._report)

        def progress(done: int, total: int) -> None:
            if self._finishing and self._custody.elected != snapshot:
                raise TransferCancelled  # the final snapshot is waiting
            show(done, total)

        try:
            folder, run_id = await in_daemon_thread(store.pin, snapshot), self._view.state.coordinator.run_id
            return await in_daemon_thread(self._target.upload, folder, run_id, snapshot.id, progress)
        finally:
            await asyncio.to_thread(store.unpin)

    async def _back_off(self, snapshot: CheckpointId, error: Exception) -> None:
        pause, was_finishing = (
            min(FIRST_PAUSE * 2 ** min(len(self._failures), 16), _LONGEST_PAUSE),
            self._finishing,
        )
        self._failures.append(error)
        self._report(events.Trouble(f"the upload of step {snapshot.step} failed: {error}"))
        self._custody.changed.notify()
        await self._custody.changed.until(lambda: self._finishing != was_finishing, pause)

    def _obstacle(self, upload: _Upload) -> str | None:
        return self._custody.why_unreportable(self._view.state, upload.snapshot, upload.place)

    def _is_reportable(self) -> bool:
        return self._unreported is not None and self._obstacle(self._unreported) is None

    async def _keep_reporting(self) -> None:
        while True:
            await self._view.changed.until(self._is_reportable)
            if self._unreported:
                await self._tell_chain(self._unreported)

    async def _tell_chain(self, upload: _Upload) -> None:
        def is_moot() -> bool:
            return self._unreported is not upload or not self._is_reportable()

        signature = None
        if await self._is_news(upload) and not is_moot():
            signature = await unless(
                self._postman.checkpoint(upload.place), self._view.changed.until(is_moot)
            )
        if signature is None and is_moot():
            self._announce(upload, None)
            return
        self._announce(upload, str(signature) if signature else None)
        if self._unreported is upload:
            self._unreported = None
        self._view.changed.notify()

    async def _is_news(self, upload: _Upload) -> bool:
        """False if the chain names this place already, or a quicker client's upload of a later epoch."""
        state = self._view.state
        if origin_of(state.coordinator.llm.checkpoint) == origin_of(upload.place):
            return False
        if (boundary := EpochBoundary.of(state)).epochs_done <= upload.snapshot.epoch + 1:
            return True
        theirs = await self._custody.archive.try_to_find(state.coordinator.llm)
        return theirs is None or boundary.newer(upload.snapshot, theirs.id) == upload.snapshot

    def _announce(self, upload: _Upload, signature: str | None) -> None:
        step, location = upload.snapshot.step, location_of(upload.place)
        if not upload.announced:
            self._report(events.Uploaded(step, location, signature))
        elif signature:
            self._report(events.Notice(f"the chain now names the upload of step {step}, {location}"))
        upload.announced = True
