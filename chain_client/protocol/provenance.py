"""What the chain forgets, and a client that follows it knows: who was in an epoch, and who set the model."""

from dataclasses import replace

from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, origin_of
from chain_client.protocol.model import GcsCheckpoint, HubCheckpoint, P2PCheckpoint, P2PGcsCheckpoint
from chain_client.protocol.state import InstanceState, RunState


class CheckpointProvenance:
    def __init__(self, state: InstanceState) -> None:
        self.latest = state
        self.reported: set[bytes] = set()  # checkpoints that are known not to be a new model of the owner's
        self.choices = 0  # counts the changes of checkpoint that may call for other weights
        self.fresh_start: EpochBoundary | None = None  # where the owner last discarded the training
        self._members: dict[int, tuple[bytes, ...]] = {}
        self.observe(state)

    def observe(self, state: InstanceState) -> None:
        before, self.latest = self.latest, state
        if (boundary := EpochBoundary.of(state)).members:
            self._members = {boundary.epochs_done: boundary.members}
        old, new = before.coordinator.llm.checkpoint, state.coordinator.llm.checkpoint
        # Only a member can set the checkpoint between one resume and the next, or make it a P2P one.
        if old != new and not _ran_throughout(before, state) and not (_is_p2p(before) and _is_p2p(state)):
            self.reported, self.choices = set(), self.choices + 1
        elif origin_of(old) != boundary.origin:
            self.reported = {boundary.origin}
            self.choices += not boundary.epochs_done
        if _is_p2p(state):
            self.reported = {boundary.origin}

    def boundary(self, state: InstanceState) -> EpochBoundary:
        boundary = EpochBoundary.of(state)
        return replace(boundary, members=self._members.get(boundary.epochs_done, ()))

    def has_discarded(self, snapshot: CheckpointId | None) -> bool:
        """Whether the owner's latest fresh start came after it."""
        return self.fresh_start is not None and (
            not snapshot or snapshot.epoch < self.fresh_start.epochs_done
        )

    def unsaved_start(self, boundary: EpochBoundary, leader: CheckpointId | None) -> EpochBoundary | None:
        """The owner's fresh start, if epochs have followed it and none of them has left a snapshot."""
        start = self.fresh_start
        stands = start and start.epochs_done < boundary.epochs_done and start.origin == boundary.origin
        return start if stands and self.has_discarded(leader) else None

    def why_unreportable(
        self,
        state: InstanceState,
        wallet: bytes,
        snapshot: CheckpointId,
        place: HubCheckpoint | GcsCheckpoint,
    ) -> str | None:
        """What speaks against telling the chain, now, where `snapshot` was uploaded."""
        coordinator, boundary = state.coordinator, EpochBoundary.of(state)
        stored = coordinator.llm.checkpoint
        if self.has_discarded(snapshot) or boundary.discards(snapshot, self.reported):
            return "the owner has changed the model or the step"  # and a late report would undo that
        if not _is_p2p(state):
            if not isinstance(stored, type(place)):  # the program would take the fee and ignore the report
                kinds = f"a {place.variant} upload cannot replace a {stored.variant} checkpoint"
                return f"{kinds} until an epoch has ended"
            if boundary.after_pause and not coordinator.run_state.in_epoch:  # it would pass for the owner's
                return "the owner may have set the checkpoint, and no epoch has begun since"
        if all(client.id.signer != wallet for client in coordinator.epoch_state.clients):
            return "only a client of the epoch may report an upload"
        return None


def _is_p2p(state: InstanceState) -> bool:
    return isinstance(state.coordinator.llm.checkpoint, P2PCheckpoint | P2PGcsCheckpoint)


def _ran_throughout(before: InstanceState, after: InstanceState) -> bool:
    is_halted = before.coordinator.run_state.halted or after.coordinator.run_state.halted
    return not is_halted and _resumes(before) == _resumes(after)


def _resumes(state: InstanceState) -> int:
    """A count that changes only when the owner resumes the run. The chain's own also counts epochs."""
    coordinator = state.coordinator
    began = coordinator.run_state.in_round or coordinator.run_state is RunState.Cooldown
    return state.clients_state.next_active - coordinator.progress.epoch - began
