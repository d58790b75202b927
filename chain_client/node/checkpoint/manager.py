"""Carrying the weights from one epoch to the next: saving, choosing, downloading and serving checkpoints."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from chain_client.concurrency import Signal, in_daemon_thread
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.checkpoint.progress import reporting
from chain_client.node.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore
from chain_client.node.checkpoint.uploaded import UploadedCheckpoint
from chain_client.node.checkpoint.voting import CheckpointVoting
from chain_client.node.interfaces import ModelSource, StartingWeights
from chain_client.node.settings import Settings
from chain_client.node.status import RunStateCache
from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, origin_of
from chain_client.protocol.checkpoint_provenance import CheckpointProvenance, FreshStart
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.model import LLM, GcsCheckpoint, HubCheckpoint
from chain_client.protocol.state import InstanceState
from chain_client.swarm import files
from chain_client.swarm.messages import GetFileList, GetPiece
from chain_client.swarm.peers import Peers
from chain_client.swarm.transport import PeerError
from trainer.models.folder import CONFIG, list_tensors

_RETRY_SECONDS = 2.0
_FETCH_ATTEMPTS = 3


class CheckpointManager:
    def __init__(
        self,
        latest: RunStateCache,
        store: CheckpointStore,
        voting: CheckpointVoting,
        peers: Peers,
        models: ModelSource,
        settings: Settings,
        report: events.Report,
    ) -> None:
        self._latest, self.store, self._voting, self._peers = latest, store, voting, peers
        self._models, self._settings, self._report = models, settings, report
        self.lost = False  # trained weights existed, and no reachable peer has them
        self.elected: Checkpoint | None = (
            None  # what the run continues from, unless that is the chain's model
        )
        self.changed = Signal()  # of `elected`
        self._uploaded = UploadedCheckpoint(store, models, report)
        self._provenance = CheckpointProvenance(latest.state)
        self._checked: Checkpoint | None = None  # the latest one that this process wrote or verified
        self._stored = store.checkpoints()
        if self._stored:
            voting.vote(self._stored[-1].id)

    @property
    def newest_folder(self) -> Path | None:
        return self._stored[-1].folder if self._stored else None

    def observe(self, state: InstanceState) -> None:
        self._provenance.observe(state)

    def choice_key(self) -> object:
        """Changes when `starting_weights` must be asked again. A member's report of an upload leaves it."""
        boundary = EpochBoundary.of(self._latest.state)
        return boundary.epochs_done, boundary.steps_done, self._provenance.choices

    async def save(self, epoch: Epoch, origin: bytes, write: Callable[[Path], Awaitable[None]]) -> bytes:
        """Keep the weights that `epoch` ended with, and vote for them. Returns their hash."""
        folder = await asyncio.to_thread(self.store.workspace, "saving")  # a crash can leave gigabytes there
        await write(folder)
        with self.store.reporting_disk_errors():
            listing = await in_daemon_thread(files.describe, list(folder.iterdir()))
        id = CheckpointId(epoch.number, epoch.step, epoch.rounds_missed, origin, files.weights_hash(listing))
        await self._store(Checkpoint(id, listing, folder), elected=False)
        self._voting.vote(id)
        return id.weights_hash

    async def starting_weights(self) -> StartingWeights:
        """The weights for the coming or current epoch. Waits for as long as they are lost."""
        boundary, unavailable = self._provenance.boundary(self._latest.state), set[CheckpointId]()
        if not boundary.epochs_done:
            return await self._from_chain(self._latest.state.coordinator.llm, None)
        while True:
            leader = await self._voting.elect(boundary, unavailable)
            llm = self._latest.state.coordinator.llm  # an upload may have been reported meanwhile
            boundary = replace(boundary, origin=origin_of(llm.checkpoint))
            upload = (
                await self._uploaded.find(llm)
                if self._provenance.may_start_afresh(boundary, leader)
                else None
            )
            chosen = self._provenance.choose(boundary, leader, upload.id if upload else None, unavailable)
            if isinstance(chosen, FreshStart):
                self._report(events.Notice("the owner has changed the model or the step; starting afresh"))
                return await self._from_chain(llm, upload)

            chosen = await self._newer_upload_or(boundary, chosen, llm, unavailable)
            if boundary.loses_training(chosen):
                if not self._settings.allow_restart:
                    await self._wait_for_lost_weights(boundary, chosen)
                    unavailable.clear()
                    continue
                self._report(events.Trouble(f"the training since step {_step(chosen)} is given up"))
            if chosen is None:
                return await self._from_chain(llm, await self._uploaded.find(llm))
            if checkpoint := await self._obtain(chosen, llm):
                await self._warn_of_an_ignored_model(boundary, chosen, llm)
                self.lost = False
                return StartingWeights(checkpoint.folder, chosen.weights_hash, chosen.origin)
            unavailable.add(chosen)

    async def latest_checkpoint(self) -> Checkpoint | None:
        """The newest one that can be had now, on our disk."""
        state = self._latest.state
        boundary, llm = self._provenance.boundary(state), state.coordinator.llm
        leader = await self._voting.elect(boundary)
        # The members' older checkpoint is better than none, if a newer upload cannot be had.
        for wanted in dict.fromkeys([await self._newer_upload_or(boundary, leader, llm), leader]):
            if wanted and (checkpoint := await self._obtain(wanted, llm)):
                return checkpoint
        return None

    def why_unreportable(self, checkpoint: CheckpointId, place: HubCheckpoint | GcsCheckpoint) -> str | None:
        """Why the chain should not be told, now, where `checkpoint` was uploaded. None if it should."""
        if not self.elected or self.elected.id.origin != checkpoint.origin:
            return "the owner has changed the model or the step"
        return self._provenance.why_unreportable(self._latest.state, self._voting.me, checkpoint, place)

    async def is_already_reported(
        self, checkpoint: CheckpointId, place: HubCheckpoint | GcsCheckpoint
    ) -> bool:
        """Whether the chain names this place already, or a quicker client's upload of a later epoch."""
        llm, boundary = self._latest.state.coordinator.llm, EpochBoundary.of(self._latest.state)
        if origin_of(llm.checkpoint) == origin_of(place):
            return True
        if boundary.epochs_done <= checkpoint.epoch + 1:
            return False
        theirs = await self._uploaded.try_to_find(llm)
        return theirs is not None and boundary.newer(checkpoint, theirs.id) != checkpoint

    async def answer(self, request: GetFileList | GetPiece) -> bytes:
        for checkpoint in self._stored:
            if checkpoint.id.weights_hash != request.weights_hash:
                continue
            if isinstance(request, GetFileList):
                return files.encode_list(checkpoint.files)
            with suppress(IndexError, OSError):
                file = checkpoint.files[request.file]
                return await asyncio.to_thread(files.read_piece, checkpoint.folder, file, request.piece)
        raise PeerError("asked for weights that we do not have")

    async def _wait_for_lost_weights(self, boundary: EpochBoundary, older: CheckpointId | None) -> None:
        if not self.lost:
            self.lost = True
            self._report(
                events.Trouble(
                    f"no reachable peer has the checkpoint of step {boundary.steps_done}; retrying. "
                    f"To resume from step {_step(older)}, pass --allow-restart"
                )
            )
        await asyncio.sleep(_RETRY_SECONDS)

    async def _warn_of_an_ignored_model(self, boundary: EpochBoundary, taken: CheckpointId, llm: LLM) -> None:
        """One epoch later, even an empty one, the chain no longer shows that the owner changed the model."""
        if taken.epoch + 1 == boundary.epochs_done or taken.origin == boundary.origin:
            return
        upload = await self._uploaded.try_to_find(llm)
        if upload is None or upload.id.origin != taken.origin:
            self._report(
                events.Trouble(
                    f"continuing from step {taken.step}, though the chain names another model. If the owner "
                    "meant to change to that, they must pause the run and set it again"
                )
            )

    def _warn_if_unsigned(self, taken: CheckpointId) -> None:
        if not self._voting.has_vote_for(taken):
            self._report(
                events.Trouble(
                    f"the weights of step {taken.step} are one member's unsigned upload, and no reachable "
                    f"peer has signed them; compare their hash with a member's: {taken.weights_hash.hex()}"
                )
            )

    async def _newer_upload_or(
        self,
        boundary: EpochBoundary,
        leader: CheckpointId | None,
        llm: LLM,
        unavailable: Collection[CheckpointId] = (),
    ) -> CheckpointId | None:
        if leader and not boundary.loses_training(leader):
            return leader
        upload = await self._uploaded.try_to_find(llm)
        return boundary.newer(leader, upload.id) if upload and upload.id not in unavailable else leader

    async def _from_chain(self, llm: LLM, upload: Checkpoint | None) -> StartingWeights:
        def identify(folder: Path) -> StartingWeights:
            parts = {folder / CONFIG, *(tensor.file for tensor in list_tensors(folder).values())}
            try:
                return StartingWeights(
                    folder, files.weights_hash(files.describe(parts)), origin_of(llm.checkpoint)
                )
            except OSError as error:
                raise UserError(f"cannot read the model in {folder} ({error.strerror}); check it") from None

        self.lost = False
        self._set_elected(None)
        if upload:
            folder = await self._uploaded.verified(llm, upload)
            self._warn_if_unsigned(upload.id)
            return StartingWeights(folder, upload.id.weights_hash, upload.id.origin)
        self._report(events.Notice("loading the model that the run names; a download may take a while"))
        return await in_daemon_thread(identify, await self._models.download(llm))

    async def _obtain(self, wanted: CheckpointId, llm: LLM) -> Checkpoint | None:
        """From our own disk, or else from peers, or else from where it was uploaded."""
        for checkpoint in self._stored:
            if checkpoint.id == wanted and (
                checkpoint == self._checked or await in_daemon_thread(checkpoint.is_intact)
            ):
                return await self._store(checkpoint, elected=True)
        if self._voting.holders(wanted):
            self._report(events.Notice(f"fetching the checkpoint of step {wanted.step} from peers"))
            for attempt in range(_FETCH_ATTEMPTS):
                await asyncio.sleep(attempt)
                if fetched := await self._download_from_peers(wanted):
                    return await self._store(fetched, elected=True)
        restored = await self._uploaded.restore(llm, wanted)
        return await self._store(restored, elected=True) if restored else None

    async def _download_from_peers(self, wanted: CheckpointId) -> Checkpoint | None:
        sources = self._voting.holders(wanted)
        for source in sources:
            with suppress(PeerError):
                listing = await files.fetch_list(self._peers, source, wanted.weights_hash)
                break
        else:
            return None
        if any(file.name.lower() == MANIFEST for file in listing):
            return None
        with self.store.reporting_disk_errors():
            folder = self.store.workspace("fetching", resume=True)
            here = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
            self.store.require_room(sum(file.size for file in listing) - here)
            progress = reporting("weights from peers", self._report)
            complete = await files.fetch_files(
                self._peers, sources, listing, folder, self._settings.concurrent_pieces, progress
            )
        return Checkpoint(wanted, listing, folder) if complete else None

    async def _store(self, checkpoint: Checkpoint, *, elected: bool) -> Checkpoint:
        kept = await asyncio.to_thread(self.store.commit, checkpoint, elected=elected)
        self._stored = [*(other for other in self.store.checkpoints() if other != kept), kept]
        self._checked, self._voting.holds = kept, kept.id
        if kept.folder != checkpoint.folder:
            if kept.id.rounds_missed:
                missed = f"the last {kept.id.rounds_missed} rounds of their epoch"
                self._report(events.Trouble(f"the weights of step {kept.id.step} lack {missed}"))
            self._report(events.Saved(kept.id.step, str(kept.folder), kept.id.weights_hash.hex()))
        if elected:
            if kept != self.elected:
                self._warn_if_unsigned(kept.id)
            self._set_elected(kept)
        return kept

    def _set_elected(self, checkpoint: Checkpoint | None) -> None:
        self.elected = checkpoint
        self.changed.notify()


def _step(checkpoint: CheckpointId | None) -> int:
    return checkpoint.step if checkpoint else 0
