"""One client's part in one epoch: facts go in, and the duties that are due come out.

During the round at height h a client applies the results of h - 2, trains its batch of h, downloads the
results of h - 1 and h, and, if elected, witnesses those of h - 1.

Duties depend on the facts alone and not on their order, so a skipped chain state needs no special case.
Results are applied round by round with no gap. A client that cannot do so, or whose lineage is outvoted,
is out of step: it publishes no result for the rest of the epoch.
"""

from collections.abc import Iterator
from dataclasses import replace

from chain_client.protocol import duties
from chain_client.protocol.announcements import Announcement, Kind, ResultClaim, extend_state_hash
from chain_client.protocol.bloom import Bloom
from chain_client.protocol.committee import quorum
from chain_client.protocol.health import next_health_check
from chain_client.protocol.lr_schedule import learning_rate
from chain_client.protocol.model import P2PCheckpoint, P2PGcsCheckpoint
from chain_client.protocol.round import RoundState, members_at
from chain_client.protocol.state import ClientState, InstanceState, RunState, Witness, WitnessProof
from chain_client.protocol.witness import merkle_root, plurality, stamped

RETAINED_ROUNDS = 8  # how far a client may fall behind and still catch up


class Epoch:
    def __init__(self, me: bytes, state: InstanceState, *, restarted: bool = False) -> None:
        """`restarted` says that an earlier process may have spoken for us in the round now under way."""
        self.me = me
        self.coordinator = coordinator = state.coordinator
        self.id = coordinator.epoch_state.start_timestamp
        self.number = coordinator.progress.epoch
        self.members = {member.signer: member for member in members_at(state, 0)}
        self.rounds: dict[int, RoundState] = {}
        self.height = -1  # in Warmup
        self.over = False
        self.applied = 0  # rounds whose results are in the weights
        self.out_of_step: str | None = None

        self._opening = coordinator  # the owner may change the settings before we have applied the last step
        self._first_height = coordinator.epoch_state.current_round.height + 1 if restarted else 0
        self._loaded_at: int | None = None
        self._is_at_dead_end = False  # out of step for want of a result, and so is everyone else
        self._lineages: dict[int, bytes] = {}
        self._ready: dict[bytes, bytes] = {}
        self.observe(state)

    # Facts

    def observe(self, state: InstanceState) -> None:
        coordinator, epoch = state.coordinator, state.coordinator.epoch_state
        if self.over:
            return
        if epoch.start_timestamp != self.id:
            self.over = True
            if epoch.start_step != self._opening.epoch_state.start_step + self.height + 1:
                self.fall_out("the epoch's last rounds passed unseen")
            return
        self.coordinator = coordinator
        self.over = not coordinator.run_state.in_epoch
        if epoch.current_round.clients_len == 0:  # no round has begun
            return
        latest = epoch.current_round.height
        settings = replace(coordinator, config=self._opening.config, model=self._opening.model)
        for height in range(max(self.height, latest - RETAINED_ROUNDS, 0), latest + 1):
            if round := epoch.round_at(height):
                if height not in self.rounds:
                    self.rounds[height] = RoundState.open(
                        replace(state, coordinator=settings), round, self.me
                    )
                self.rounds[height].witnesses = round.witnesses
            elif height >= self.applied:
                self.fall_out(f"round {height} has left the chain's memory")
        self.height = latest
        if self.applied <= latest - RETAINED_ROUNDS:
            self._give_up_applying()
        self.rounds = {h: ledger for h, ledger in self.rounds.items() if h > latest - RETAINED_ROUNDS}
        self._lineages = {h: mine for h, mine in self._lineages.items() if h > latest - RETAINED_ROUNDS}

    def loaded(self, weights_hash: bytes) -> None:
        """The epoch's starting weights are in the engine, and results can be checked."""
        self._loaded_at = self.height
        self._lineages |= {0: weights_hash, 1: weights_hash}
        self._compare_lineage(0)

    def hear(self, announcement: Announcement) -> None:
        """Take in a member's announcement, our own too. The caller has checked its signature."""
        if announcement.epoch != self.id or announcement.sender not in self.members:
            return
        if announcement.kind is Kind.READY and announcement.lineage:
            self._ready.setdefault(announcement.sender, announcement.lineage)
        elif ledger := self.rounds.get(announcement.height):
            ledger.record(announcement)
        self._compare_lineage(announcement.height)

    def received(self, announcement: Announcement, trainer_nonce: int) -> None:
        """An announced result is here and has passed every check."""
        if ledger := self.rounds.get(announcement.height):
            ledger.hold(announcement, trainer_nonce)

    def refused(self, announcement: Announcement) -> None:
        """An announced result is the one that its author signed, and is malformed."""
        if ledger := self.rounds.get(announcement.height):
            ledger.refuse(announcement)

    def found_twins(self, one: Announcement, other: Announcement) -> Announcement:
        """Two results for different data have the same content. Returns the copy.

        Nobody can announce a result before knowing it, so that is the one that we heard of last.
        """

        def order_heard(result: Announcement) -> tuple[int, int]:
            ledger = self.rounds.get(result.height)
            return result.height, list(ledger.candidates).index(result.sender) if ledger else 0

        copy = max(one, other, key=order_heard)
        if ledger := self.rounds.get(copy.height):
            ledger.copies.add(copy)
        return copy

    def did_apply(self, duty: duties.Apply) -> None:
        if self.out_of_step:
            return
        commitments = [result.result.commitment for result in duty.results if result.result]
        before = self._lineages[duty.height + 1]
        self._lineages[duty.height + 2] = extend_state_hash(before, duty.step, duty.rate, commitments)
        self.applied = duty.height + 1
        self._compare_lineage(duty.height + 2)

    def fall_out(self, reason: str) -> None:
        self.out_of_step = self.out_of_step or reason
        self._is_at_dead_end = False

    def _give_up_applying(self) -> None:
        """If a result died with its holders, nobody can go on, and our weights are still the newest."""
        lacks_result = self._is_at_dead_end or (
            self._can_apply and isinstance(self._apply(), duties.QueryMissingResults)
        )
        # Only one who had the result can have trained two rounds on, and be witnessed a round after that.
        later = [ledger for height, ledger in self.rounds.items() if height >= self.applied + 3]
        others_went_on = any(any(w.broadcast_bloom.bits) for r in later for w in r.timely_witnesses)
        self.fall_out(f"the results of round {self.applied} could not be applied in time")
        self._is_at_dead_end = lacks_result and not others_went_on

    def _compare_lineage(self, height: int) -> None:
        mine, ledger = self._lineages.get(height), self.rounds.get(height)
        claims = (self._ready if height == 0 else {}) | (ledger.lineages if ledger else {})
        voters = ledger.members if ledger else self.members.values()
        # Those who have yet to speak are counted as agreeing, so that the verdict is certain.
        if mine and plurality(claims.get(member.signer, mine) for member in voters) not in (mine, None):
            self.fall_out(f"the other members hold different weights in round {height}")

    # What follows from them

    @property
    def step(self) -> int:
        """The step of the latest round."""
        return self._opening.epoch_state.start_step + self.height

    @property
    def rounds_missed(self) -> int:
        return max(self.height - 1 - self.applied, 0)

    @property
    def has_weights(self) -> bool:
        """Whether the engine holds weights that are worth saving."""
        return self._can_apply or self._is_at_dead_end

    @property
    def _can_apply(self) -> bool:
        return self._loaded_at is not None and not self.out_of_step

    @property
    def caught_up(self) -> bool:
        return self._can_apply and not self.rounds_missed

    def due(self) -> Iterator[duties.Duty]:
        if self._loaded_at is not None:
            yield from self._collect_and_apply()
        if self.over or self.coordinator.epoch_state.index_of(self.me) is None:
            return
        if self.height < 0:
            yield from self._warm_up()
        else:
            yield from self._take_part(self.rounds[self.height], self.rounds.get(self.height - 1))

    def announcement(self, height: int, kind: Kind, result: ResultClaim | None = None) -> Announcement:
        return Announcement(self.me, self.id, height, kind, self._lineages.get(height), result)

    def witness(self, participant_keys: tuple[int, ...], broadcast_keys: tuple[int, ...]) -> Witness:
        """This round's proof, with the filters and root of the round before."""
        index = self.coordinator.epoch_state.index_of(self.me)
        assert index is not None
        if self.height < 0:
            ready = merkle_root(sorted(self._ready.values()))
            return Witness(WitnessProof(index, index, 0), Bloom(), Bloom(), ready)
        proof = self.rounds[self.height].selection.witness_proof(index)
        if self.height == 0:
            return Witness(proof, Bloom(), Bloom(), merkle_root([]))
        participants, commitments = self.rounds[self.height - 1].attestation()
        broadcasts = Bloom.of(commitments, stamped(broadcast_keys, self.step))
        return Witness(proof, Bloom.of(participants, participant_keys), broadcasts, merkle_root(commitments))

    def _warm_up(self) -> Iterator[duties.Duty]:
        if self._loaded_at is not None and self.me not in self._ready:
            yield duties.Announce(0, Kind.READY)
        if self._ready.keys() == self.members.keys():
            yield duties.SendWarmupWitness()

    def _collect_and_apply(self) -> Iterator[duties.Duty]:
        applying = self._can_apply and not self.caught_up
        if applying:
            yield self._apply()
        for height, ledger in self.rounds.items():
            to_apply = applying and self.applied <= height < self.height - 1
            if to_apply or (height >= self.height - 1 and not self.over):
                yield from map(duties.Fetch, ledger.wanted())

    def _apply(self) -> duties.Duty:
        ledger, witnesses = self.rounds[self.applied], self.rounds[self.applied + 1].timely_witnesses
        winners = ledger.judge(witnesses, quorum(self._opening.config.witness_nodes, len(witnesses)))
        if winners is None:
            return duties.QueryMissingResults(ledger.height)
        llm = self._opening.llm
        if isinstance(llm.checkpoint, P2PCheckpoint | P2PGcsCheckpoint):
            # A newcomer's first results come from an empty momentum.
            winners = [result for result in winners if ledger.held[result] >= llm.cold_start_warmup_steps]
        authors = {result.sender for result in winners}
        untrained = tuple(batch for author, batch in ledger.batches.items() if author not in authors)
        step = ledger.step + 2
        return duties.Apply(
            ledger.height, step, learning_rate(self._opening, step), tuple(winners), untrained
        )

    def _take_part(self, now: RoundState, before: RoundState | None) -> Iterator[duties.Duty]:
        clients = self.coordinator.epoch_state.clients
        healthy = [client.id.signer for client in clients if client.state is ClientState.Healthy]
        collected = before is None or not any(map(before.awaits, healthy))

        if before and before.awaits(self.me):
            yield duties.Announce(before.height, Kind.ABSTAIN)
        elif now.awaits(self.me):
            if self.out_of_step or now.height < self._first_height or self.me not in healthy:
                yield duties.Announce(now.height, Kind.ABSTAIN)
            elif self.caught_up:
                yield self._train(now, before)
        elif self.me not in now.finished and (self.out_of_step or (collected and self.caught_up)):
            yield duties.Announce(now.height, Kind.FINISHED)

        if self._loaded_at is None:
            return
        # A witness that has not had its chance to collect a round would make its members look absent.
        followed = max(now.height - 1, 0) >= self._first_height and (
            collected or self._loaded_at < now.height
        )
        all_done = collected and now.finished.issuperset(healthy)
        # If nobody can train, empty rounds would use up the run's steps. One with no witness ends the epoch.
        is_futile = before and not before.delivered and self.me in before.abstained & now.abstained
        if (
            now.elected
            and followed
            and not is_futile
            and (all_done or self.coordinator.run_state is RunState.RoundWitness)
            and not now.has_witness(self.me)
        ):
            yield duties.SendWitness(now.height)
        if accusation := next_health_check(self.coordinator, self.rounds, self.me):
            yield accusation

    def _train(self, now: RoundState, before: RoundState | None) -> duties.Train:
        rates = learning_rate(self._opening, now.step), learning_rate(self._opening, now.step - 1)
        follows = before is not None and before.height >= self._first_height and self.me in before.delivered
        return duties.Train(now.height, now.step, now.batches[self.me], *rates, follows)
