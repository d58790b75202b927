"""Keeping the model from one epoch to the next: saving it, electing it, fetching it and serving it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from chain_client.concurrency import Signal, in_daemon_thread
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.checkpoint.progress import reporting
from chain_client.node.checkpoint.remote import RemoteCheckpoint
from chain_client.node.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore
from chain_client.node.checkpoint.voting import CheckpointVoting
from chain_client.node.settings import Settings
from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, origin_of
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.model import LLM, GcsCheckpoint, HubCheckpoint
from chain_client.protocol.provenance import CheckpointProvenance
from chain_client.protocol.state import InstanceState
from chain_client.swarm import files
from chain_client.swarm.messages import GetFileList, GetPiece
from chain_client.swarm.peers import Peers
from chain_client.swarm.transport import PeerError
from trainer.models.folder import CONFIG, list_tensors

_SECONDS_BETWEEN_SEARCHES = 2.0
_FETCH_ATTEMPTS = 3


@dataclass(frozen=True)
class StartingWeights:
    folder: Path
    hash: bytes
    origin: bytes


class CheckpointManager:
    def __init__(
        self,
        state: InstanceState,
        store: CheckpointStore,
        ballot: CheckpointVoting,
        peers: Peers,
        settings: Settings,
        report: events.Report,
    ) -> None:
        self.store, self._ballot, self._peers = store, ballot, peers
        self._settings, self._report = settings, report
        self.lost = False  # trained weights existed, and nobody in reach has them
        self.elected: Checkpoint | None = None  # what the run goes on from, unless that is the chain's
        self.changed = Signal()  # of `elected`
        self.archive = RemoteCheckpoint(store, settings, report)
        self.history = CheckpointProvenance(state)
        self._checked: Checkpoint | None = None  # the latest one that this process wrote or verified
        self._stored = store.snapshots()
        if self._stored:
            ballot.vote(self._stored[-1].id)

    @property
    def newest_folder(self) -> Path | None:
        return self._stored[-1].folder if self._stored else None

    def need(self, state: InstanceState) -> object:
        """Changes when `starting_weights` must be asked again. A report must not interrupt their loading."""
        boundary = EpochBoundary.of(state)
        return boundary.epochs_done, boundary.steps_done, self.history.choices

    async def save(self, epoch: Epoch, origin: bytes, write: Callable[[Path], Awaitable[None]]) -> bytes:
        """Keep the weights that `epoch` ended with, and vote for them. Returns their hash."""
        folder = await asyncio.to_thread(self.store.workspace, "saving")  # a crash can leave gigabytes there
        await write(folder)
        with self.store.explaining_faults():
            listing = await in_daemon_thread(files.describe, list(folder.iterdir()))
        id = CheckpointId(epoch.number, epoch.step, epoch.rounds_missed, origin, files.weights_hash(listing))
        await self._keep(Checkpoint(id, listing, folder), elected=False)
        self._ballot.vote(id)
        return id.weights_hash

    async def starting_weights(self, state: InstanceState) -> StartingWeights:
        """The weights for the coming or current epoch. Waits for as long as they are lost."""
        history, passed_over = self.history, set[CheckpointId]()
        boundary, llm = history.boundary(state), state.coordinator.llm
        if not boundary.epochs_done:
            return await self._from_chain(llm, None)
        while True:
            leader = await self._ballot.elect(boundary, passed_over)
            llm = history.latest.coordinator.llm  # an upload may have been reported meanwhile
            boundary = replace(boundary, origin=origin_of(llm.checkpoint))
            if start := history.unsaved_start(boundary, leader):
                if not boundary.has_trained_since(start.epochs_done, start.steps_done):
                    return await self._from_chain(llm, await self.archive.find(llm))
                leader = None
            if leader and boundary.discards(leader, history.reported):
                # Unless the new checkpoint is only an upload of this very training.
                upload = await self.archive.find(llm)
                if upload and upload.id not in passed_over:
                    leader = boundary.newer(leader, upload.id) or leader
                if upload and upload.id.origin == leader.origin:
                    history.reported.add(boundary.origin)
                if boundary.discards(leader, history.reported):
                    history.fresh_start = boundary
                    self._report(
                        events.Notice("the owner has changed the model or the step; starting afresh")
                    )
                    return await self._from_chain(llm, upload)
            if leader and history.has_discarded(leader):  # the owner has taken the change back
                history.fresh_start = None
            leader = await self._or_upload(boundary, leader, llm, passed_over)
            if not boundary.loses_training(leader) or self._settings.allow_restart:
                if boundary.loses_training(leader):
                    self._report(events.Trouble(f"the training since step {_step(leader)} is given up"))
                if leader is None:
                    return await self._from_chain(llm, await self.archive.find(llm))
                if snapshot := await self._obtain(leader, llm):
                    await self._warn_of_an_untried_model(boundary, leader, llm)
                    self.lost = False
                    return StartingWeights(snapshot.folder, leader.weights_hash, leader.origin)
                passed_over.add(leader)
                continue
            if not self.lost:
                self.lost = True
                self._report(
                    events.Trouble(
                        f"nobody in reach has the weights of step {boundary.steps_done}; waiting for one "
                        f"who does. To go on from those of step {_step(leader)}, pass --allow-restart"
                    )
                )
            passed_over.clear()
            await asyncio.sleep(_SECONDS_BETWEEN_SEARCHES)

    async def latest_snapshot(self, state: InstanceState) -> Checkpoint | None:
        boundary, llm = self.history.boundary(state), state.coordinator.llm
        leader = await self._ballot.elect(boundary)
        # The members' older snapshot is better than none, if a newer upload cannot be had.
        for wanted in dict.fromkeys([await self._or_upload(boundary, leader, llm), leader]):
            if wanted and (snapshot := await self._obtain(wanted, llm)):
                return snapshot
        return None

    def why_unreportable(
        self, state: InstanceState, snapshot: CheckpointId, place: HubCheckpoint | GcsCheckpoint
    ) -> str | None:
        """What speaks against telling the chain, now, where `snapshot` was uploaded."""
        if not self.elected or self.elected.id.origin != snapshot.origin:
            return "the owner has changed the model or the step"
        return self.history.why_unreportable(state, self._ballot.me, snapshot, place)

    async def answer(self, request: GetFileList | GetPiece) -> bytes:
        for snapshot in self._stored:
            if snapshot.id.weights_hash != request.weights_hash:
                continue
            if isinstance(request, GetFileList):
                return files.encode_list(snapshot.files)
            with suppress(IndexError, OSError):
                file = snapshot.files[request.file]
                return await asyncio.to_thread(files.read_piece, snapshot.folder, file, request.piece)
        raise PeerError("asked for weights that we do not have")

    async def _warn_of_an_untried_model(self, boundary: EpochBoundary, taken: CheckpointId, llm: LLM) -> None:
        """One epoch later, even an empty one, the chain no longer shows that the owner changed the model."""
        if taken.epoch + 1 == boundary.epochs_done or taken.origin == boundary.origin:
            return
        upload = await self.archive.try_to_find(llm)
        if upload is None or upload.id.origin != taken.origin:
            self._report(
                events.Trouble(
                    f"going on from step {taken.step}, though the chain names another model. If the owner "
                    "meant to change to that, they must pause the run and set it again"
                )
            )

    def _warn_if_unsigned(self, taken: CheckpointId) -> None:
        if not self._ballot.has_vote_for(taken):
            self._report(
                events.Trouble(
                    f"the weights of step {taken.step} are one member's unsigned upload, and no client in "
                    f"reach has signed them; compare their hash with a member's: {taken.weights_hash.hex()}"
                )
            )

    async def _or_upload(
        self,
        boundary: EpochBoundary,
        leader: CheckpointId | None,
        llm: LLM,
        passed_over: Collection[CheckpointId] = (),
    ) -> CheckpointId | None:
        if leader and not boundary.loses_training(leader):
            return leader
        upload = await self.archive.try_to_find(llm)
        return boundary.newer(leader, upload.id) if upload and upload.id not in passed_over else leader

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
        self._go_on_from(None)
        if upload:
            folder = await self.archive.verified(llm, upload)
            self._warn_if_unsigned(upload.id)
            return StartingWeights(folder, upload.id.weights_hash, upload.id.origin)
        self._report(events.Notice("loading the model that the run names; a download may take a while"))
        return await in_daemon_thread(identify, await self.archive.download(llm))

    async def _obtain(self, wanted: CheckpointId, llm: LLM) -> Checkpoint | None:
        """From our own disk, or else from peers, or else from where it was uploaded."""
        for snapshot in self._stored:
            if snapshot.id == wanted and (
                snapshot == self._checked or await in_daemon_thread(snapshot.is_intact)
            ):
                return await self._keep(snapshot, elected=True)
        if self._ballot.holders(wanted):
            self._report(events.Notice(f"fetching the weights of step {wanted.step} from peers"))
            for attempt in range(_FETCH_ATTEMPTS):
                await asyncio.sleep(attempt)
                if fetched := await self._fetch(wanted):
                    return await self._keep(fetched, elected=True)
        restored = await self.archive.restore(llm, wanted)
        return await self._keep(restored, elected=True) if restored else None

    async def _fetch(self, wanted: CheckpointId) -> Checkpoint | None:
        sources = self._ballot.holders(wanted)
        for source in sources:
            with suppress(PeerError):
                listing = await files.fetch_list(self._peers, source, wanted.weights_hash)
                break
        else:
            return None
        if any(file.name.lower() == MANIFEST for file in listing):
            return None
        with self.store.explaining_faults():
            folder = self.store.workspace("fetching", resume=True)
            here = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
            self.store.require_room(sum(file.size for file in listing) - here)
            progress = reporting("weights from peers", self._report)
            complete = await files.fetch_files(
                self._peers, sources, listing, folder, self._settings.concurrent_pieces, progress
            )
        return Checkpoint(wanted, listing, folder) if complete else None

    async def _keep(self, snapshot: Checkpoint, *, elected: bool) -> Checkpoint:
        kept = await asyncio.to_thread(self.store.publish, snapshot, elected=elected)
        self._stored = [*(other for other in self.store.snapshots() if other != kept), kept]
        self._checked, self._ballot.holds = kept, kept.id
        if kept.folder != snapshot.folder:
            if kept.id.rounds_missed:
                missed = f"the last {kept.id.rounds_missed} rounds of their epoch"
                self._report(events.Trouble(f"the weights of step {kept.id.step} lack {missed}"))
            self._report(events.Saved(kept.id.step, str(kept.folder), kept.id.weights_hash.hex()))
        if elected:
            if kept != self.elected:
                self._warn_if_unsigned(kept.id)
            self._go_on_from(kept)
        return kept

    def _go_on_from(self, snapshot: Checkpoint | None) -> None:
        self.elected = snapshot
        self.changed.notify()


def _step(snapshot: CheckpointId | None) -> int:
    return snapshot.step if snapshot else 0
