"""Which checkpoint the next epoch starts from.

It is the newest one, as elected by the members of the epoch that made it. The location that the chain names
holds the untrained model, or else an upload that only one member vouches for, so it is the last resort.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from chain_client.protocol.model import CheckpointLocation, GcsRepo, HubRepo
from chain_client.protocol.state import ClientState, InstanceState, RunState


@dataclass(frozen=True)
class CheckpointId:
    epoch: int
    step: int  # the epoch's last
    rounds_missed: int  # whose results should have been applied, and could not be had
    origin: bytes  # identifies the location of the model that this training began from
    weights_hash: bytes


@dataclass(frozen=True)
class Vote:
    voter: bytes
    checkpoint: CheckpointId
    signature: bytes = field(default=b"", compare=False)


def origin_of(location: CheckpointLocation) -> bytes:
    """The same for Hub and P2P, which the chain swaps by itself."""
    place: tuple[str | None, ...] = ()
    if isinstance(location, HubRepo):
        place = ("hub", location.repo_id, location.revision)
    elif isinstance(location, GcsRepo):
        place = ("gcs", location.bucket, location.prefix)
    return sha256("\0".join(part or "" for part in place).encode()).digest()


@dataclass(frozen=True)
class EpochBoundary:
    """The latest point between two epochs. Two are equal when they call for the same weights."""

    epochs_done: int
    steps_done: int
    origin: bytes
    after_pause: bool = field(compare=False)
    members: tuple[bytes, ...] = field(compare=False)  # of the last epoch; the chain forgets them at Warmup

    @classmethod
    def of(cls, state: InstanceState) -> "EpochBoundary":
        coordinator, epoch = state.coordinator, state.coordinator.epoch_state
        under_way = coordinator.run_state.in_epoch
        stayed = {c.id.signer for c in epoch.clients} | {
            c.id.signer for c in epoch.exited_clients if c.state is ClientState.Withdrawn
        }
        ended = not under_way and epoch.current_round.clients_len > 0
        return cls(
            epochs_done=coordinator.progress.epoch + (coordinator.run_state is RunState.Cooldown),
            steps_done=max((epoch.start_step if under_way else coordinator.progress.step) - 1, 0),
            origin=origin_of(coordinator.llm.checkpoint),
            after_pause=epoch.cold_start_epoch and coordinator.run_state is not RunState.Cooldown,
            members=tuple(
                c.id.signer for c in state.clients_state.clients if ended and c.id.signer in stayed
            ),
        )

    def could_follow(self, checkpoint: CheckpointId) -> bool:
        """A checkpoint is from a later step only if the owner has rewound the run, which takes a pause."""
        return checkpoint.epoch < self.epochs_done and (
            checkpoint.step <= self.steps_done or self.after_pause
        )

    def loses_training(self, checkpoint: CheckpointId | None) -> bool:
        """Whether an epoch since `checkpoint`, or since the run began, can have applied a step."""
        return self.has_trained_since(*((checkpoint.epoch + 1, checkpoint.step) if checkpoint else (0, 0)))

    def has_trained_since(self, epochs_done: int, steps_done: int) -> bool:
        """Each epoch uses at least one step, and applies nothing until its third."""
        epochs, steps = self.epochs_done - epochs_done, self.steps_done - steps_done
        return epochs > 0 and steps >= epochs + 2

    def newer(self, leader: CheckpointId | None, upload: CheckpointId) -> CheckpointId | None:
        """An upload is used only for epochs of which no reachable peer has a checkpoint."""
        is_possible = upload.epoch < self.epochs_done and upload.step <= self.steps_done
        return upload if is_possible and (leader is None or upload.epoch > leader.epoch) else leader

    def discards(self, checkpoint: CheckpointId, reported: Collection[bytes]) -> bool:
        """Whether the owner has rewound the run or changed its model, which takes a pause.

        `reported` are origins known to have been set by a member, as any may, and not by the owner.
        """
        changed = self.after_pause and self.origin != checkpoint.origin and self.origin not in reported
        return changed or checkpoint.step > self.steps_done


@dataclass(frozen=True)
class Tally:
    leader: CheckpointId | None
    final: bool  # no vote that we still await could change it


def tally(
    boundary: EpochBoundary, roster: Sequence[bytes], votes: Iterable[Vote], awaited: Collection[bytes]
) -> Tally:
    """Most votes win. A tie goes to fewer rounds missed, and then to the lowest index.

    The last epoch's members decide. If none of them has a checkpoint of it, the whole roster does.
    """
    cast = {vote.voter: vote.checkpoint for vote in votes if boundary.could_follow(vote.checkpoint)}
    last_epoch = boundary.epochs_done - 1
    by_members = any(member in cast and cast[member].epoch == last_epoch for member in boundary.members)
    voters = boundary.members if by_members else roster
    newest = max((cast[voter].epoch for voter in voters if voter in cast), default=None)
    counts = Counter(cast[voter] for voter in voters if voter in cast and cast[voter].epoch == newest)
    # Counter keeps the order of first votes, and the sort is stable, so the lowest index wins what is left.
    ranked = sorted(counts, key=lambda checkpoint: (-counts[checkpoint], checkpoint.rounds_missed))
    undecided = sum(v in awaited and not (v in cast and cast[v].epoch == last_epoch) for v in voters)
    if not ranked:
        return Tally(None, undecided == 0)
    lead = counts[ranked[0]] - (counts[ranked[1]] if len(ranked) > 1 else 0)
    unbeatable = newest == last_epoch and lead > undecided and (by_members or not boundary.members)
    return Tally(ranked[0], undecided == 0 or unbeatable)
