"""The client's epochs, one after another: have the right weights for each, work it, and keep the result."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from solders.keypair import Keypair

from chain_client.concurrency import in_daemon_thread, unless
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.access import AccessPolicy
from chain_client.node.checkpoint import model_source
from chain_client.node.checkpoint.manager import CheckpointManager, StartingWeights
from chain_client.node.epoch_runner import EpochRunner
from chain_client.node.status import RunStateCache
from chain_client.node.training import dataset, run_config
from chain_client.node.training.trainer import LocalTrainer
from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.lr_schedule import is_cold_start
from chain_client.protocol.state import NodeIdentity, RunState
from trainer.engine import EngineCrashed
from trainer.errors import TrainerError
from trainer.models.folder import CONFIG
from trainer.parallelism import ModelShape, NoPlan

_CRASHES_IN_A_ROW = 3


class EpochLoop:
    def __init__(
        self,
        me: NodeIdentity,
        view: RunStateCache,
        custody: CheckpointManager,
        bench: LocalTrainer,
        report: events.Report,
    ) -> None:
        self._me, self._view, self._custody, self._bench, self._report = me, view, custody, bench, report
        self.shifts: deque[EpochRunner] = deque()  # those that we have yet to conclude, oldest first
        self._prepared: tuple[object, StartingWeights] | None = None
        self._has_loaded = False
        self._crashes = 0

    def is_busy(self) -> bool:
        """Whether ending the current phase now would waste our work, or announce a pause before we saved."""
        if self._view.state.coordinator.run_state is RunState.Cooldown:
            return bool(self.shifts)
        return any(shift.is_busy for shift in self.shifts if not shift.epoch.over)

    def is_willing(self) -> bool:
        """Whether to join. We load first where we can, but peers give their weights only to the roster."""
        if self._custody.lost or any(shift.failure for shift in self.shifts):
            return False
        return self._has_loaded or not self._can_prepare()

    def next_vote_epoch(self) -> int:
        return self.shifts[0].epoch.number if self.shifts else EpochBoundary.of(self._view.state).epochs_done

    async def plan_ahead(self, policy: AccessPolicy) -> None:
        """Refuse a run that this machine cannot train, and start the workers."""
        state = self._view.state
        if state.coordinator.run_state is RunState.Finished:
            return
        if own := await in_daemon_thread(self._own_config):
            await self._bench.arrange(state, own)
            return
        llm, has_trained = state.coordinator.llm, EpochBoundary.of(state).epochs_done > 0
        try:
            config = await in_daemon_thread(model_source.model_config, llm, policy)
            await in_daemon_thread(ModelShape.from_config, config)
        except (UserError, TrainerError) as error:
            # Any member can overwrite the chain's checkpoint, and the model will come from peers anyway.
            if not has_trained:
                raise
            await in_daemon_thread(dataset.require_data, llm, policy, Keypair())
            self._report(events.Trouble(f"planning waits for the members' copy of the model: {error}"))
            return
        try:
            await self._bench.arrange(state, config)
        except NoPlan as refusal:
            if not has_trained:
                raise
            # This too may be a member's doing, but joining only to fail would cost the whole epoch a client.
            raise NoPlan(
                f"the model that the chain names does not suit this machine: {refusal}. If the run trains "
                "another, ask its owner to set the checkpoint right"
            ) from None

    async def work(self) -> None:
        """Returns when the run has finished, and our last epoch is saved."""
        view = self._view
        while self.shifts or view.state.coordinator.run_state is not RunState.Finished:
            shift, need = self.shifts[0] if self.shifts else None, self._need()
            weights = self._prepared[1] if self._prepared and self._prepared[0] == need else None
            if shift and (shift.weights or shift.epoch.over):
                await self._conclude(shift)
            elif shift and weights:
                await self._begin(shift, weights)
            elif weights or not self._can_prepare():
                await view.changed.wait()
            else:
                await self._prepare(need)

    def _own_config(self) -> Path | None:
        if folder := self._custody.newest_folder:
            with suppress(TrainerError):  # a damaged snapshot is fetched again
                ModelShape.from_config(folder / CONFIG)
                return folder / CONFIG
        return None

    def _need(self) -> object:
        """Everything that decides what the engine must hold."""
        coordinator = self._view.state.coordinator
        llm, finished = coordinator.llm, coordinator.run_state is RunState.Finished
        settings = llm.optimizer, llm.max_seq_len, llm.data_location, coordinator.config
        return self._custody.need(self._view.state), settings, finished

    def _can_prepare(self) -> bool:
        state = self._view.state
        if state.coordinator.run_state.in_epoch:
            return bool(self.shifts)
        is_on_roster = self._view.roster.get(self._me.signer) == self._me.p2p_identity
        return is_on_roster or EpochBoundary.of(state).epochs_done == 0

    async def _prepare(self, need: object) -> None:
        async def load() -> None:
            weights = await self._custody.starting_weights(self._view.state)
            await self._bench.load(self._view.state, weights)
            self._prepared, self._has_loaded = (need, weights), True
            self._view.changed.notify()

        run_config.require_trainable(self._view.state)
        self._prepared = None
        await unless(load(), self._view.changed.until(lambda: self._need() != need))

    async def _begin(self, shift: EpochRunner, weights: StartingWeights) -> None:
        await self._bench.load(self._view.state, weights)  # plans again if our share has changed
        if is_cold_start(shift.epoch.coordinator):
            await self._bench.engine.reset_momentum()
        if not shift.epoch.over:
            shift.begin(weights)

    async def _conclude(self, shift: EpochRunner) -> None:
        await shift.changed.until(lambda: shift.ended)
        epoch, failure, bench = shift.epoch, shift.failure, self._bench
        if shift.weights and epoch.has_weights and epoch.height >= 0:
            bench.saved_as(await self._custody.save(epoch, shift.weights.origin, bench.engine.save))
            if any(later.epoch.height >= 0 for later in self.shifts if later is not shift):
                self._report(
                    events.Trouble(
                        "the next epoch began while we were still saving; use a faster disk for "
                        "--checkpoint-dir, or ask the run's owner for a longer cooldown_time"
                    )
                )
        self._crashes = self._crashes + 1 if failure else 0
        if isinstance(failure, EngineCrashed) and self._crashes < _CRASHES_IN_A_ROW:
            await bench.close()
        elif failure and epoch.step + 1 < epoch.coordinator.config.total_steps:
            raise failure
        self.shifts.popleft()
        self._prepared = None
        self._view.changed.notify()
