"""Working through one epoch: a task for each duty, for as long as that duty is due."""

import asyncio
import random
import time

from solders.pubkey import Pubkey

from chain_client.concurrency import Signal, Tasks, background
from chain_client.node import events
from chain_client.node.checkpoint.manager import StartingWeights
from chain_client.node.onchain.transactions import TxSubmitter
from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.node.training.trainer import LocalTrainer
from chain_client.node.validation import ResultValidator
from chain_client.protocol import duties
from chain_client.protocol.announcements import Announcement, Kind
from chain_client.protocol.bloom import random_keys
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import ClientState, InstanceState, Witness
from chain_client.swarm.exchange import Exchange
from chain_client.swarm.peers import Peers
from trainer.engine import EngineCrashed, NonFinite
from trainer.errors import TrainerError

CATCH_UP_SECONDS = 20.0  # how long to wait, once the epoch is over, for a result that we still lack


class EpochRunner:
    def __init__(
        self,
        epoch: Epoch,
        peers: Peers,
        bench: LocalTrainer,
        postman: TxSubmitter,
        meter: WitnessMetrics,
        report: events.Report,
    ) -> None:
        self.epoch = epoch
        self.changed = Signal()
        self.exchange = Exchange(epoch, peers, self.changed, meter.downloaded)
        self._intake = ResultValidator(epoch, self.exchange, bench, report)
        self.weights: StartingWeights | None = None  # those that it started from
        self.failure: TrainerError | None = None
        self.ended = False
        self._bench, self._postman, self._meter, self._report = bench, postman, meter, report
        self._tasks: dict[duties.Duty, asyncio.Task[None]] = {}
        self._group: Tasks | None = None
        self._last_witnessed = 0
        self._dropped: set[bytes] = set()
        self._random = random.Random()

    @property
    def is_busy(self) -> bool:
        """Whether ending the current phase now would waste our own work."""
        if self.epoch.height < 0:
            return self.weights is None
        precious = duties.Train | duties.Apply | duties.SendWitness
        return any(isinstance(duty, precious) and not task.done() for duty, task in self._tasks.items())

    def observe(self, state: InstanceState) -> None:
        epoch, height = self.epoch, self.epoch.height
        epoch.observe(state)
        if epoch.height > height:
            self._meter.begin_round(epoch.height)
            self.exchange.forget_old_rounds()
            self._intake.forget_old_rounds()
            if self.weights:
                self._bench.prefetch(epoch)
        for ledger in epoch.rounds.values():
            if ledger.has_witness(epoch.me):
                self._witnessed(ledger.step)
        listed = (*epoch.coordinator.epoch_state.clients, *epoch.coordinator.epoch_state.exited_clients)
        for wallet in {c.id.signer for c in listed if c.state is ClientState.Dropped} - self._dropped:
            self._dropped.add(wallet)
            self._report(events.Dropped(epoch.step, str(Pubkey(wallet)), is_us=wallet == epoch.me))
        self._reconcile()  # at once: a witness names no round, so a late one would describe the wrong round
        self.changed.notify()

    def begin(self, weights: StartingWeights) -> None:
        self.weights = weights
        self.epoch.loaded(weights.hash)
        self.changed.notify()

    async def run(self) -> None:
        """Returns when the epoch is over and its last step is applied, or cannot be."""
        epoch = self.epoch
        others = [member for member in epoch.members.values() if member.signer != epoch.me]
        async with background(
            *map(self.exchange.listen, others), self._warn_when_out_of_step()
        ) as self._group:
            try:
                self._group.start(self._keep_reconciling())
                await self.changed.until(lambda: epoch.over)
                await self._finish_applying()
            finally:
                self._group = None
        self.ended = True
        self.changed.notify()

    async def _keep_reconciling(self) -> None:
        while True:
            self._reconcile()
            await self.changed.wait()

    async def _finish_applying(self) -> None:
        epoch = self.epoch
        while not await self.changed.until(
            lambda: epoch.caught_up or epoch.out_of_step or not epoch.has_weights, CATCH_UP_SECONDS
        ):
            if not any(isinstance(duty, duties.Apply) for duty in self._tasks):
                self._report(events.Trouble(f"nobody sent the results of round {epoch.applied}"))
                return

    async def _warn_when_out_of_step(self) -> None:
        await self.changed.until(lambda: self.epoch.out_of_step)
        self._report(events.Trouble(f"out of step until the next epoch: {self.epoch.out_of_step}"))

    def _reconcile(self) -> None:
        if self._group is None:
            return
        due = dict.fromkeys(self.epoch.due())
        for duty in self._tasks.keys() - due.keys():
            self._tasks.pop(duty).cancel()
        for duty in due:
            if duty not in self._tasks:  # a finished task stays listed, so that nothing is done twice
                self._tasks[duty] = self._group.start(self._carry_out(duty))

    async def _carry_out(self, duty: duties.Duty) -> None:
        try:
            match duty:
                case duties.Announce():
                    self.exchange.announce(duty.height, duty.kind)
                case duties.Train():
                    await self._train(duty)
                case duties.Fetch():
                    await self._fetch(duty.announcement)
                case duties.QueryMissingResults():
                    await self.exchange.ask_around(duty.height)
                case duties.Apply():
                    await self._apply(duty)
                case duties.SendWarmupWitness():
                    await self._postman.warmup_witness(self._witness())
                case duties.SendWitness():
                    step = self.epoch.step
                    if await self._postman.witness(self._witness(), self._meter.metadata(step)):
                        self._witnessed(step)
                case duties.SendHealthCheck():
                    await self._postman.accuse(duty)
        except EngineCrashed as crash:
            self.failure = crash
            self.epoch.fall_out(str(crash))
        self.changed.notify()

    async def _train(self, duty: duties.Train) -> None:
        try:
            trained = await self._bench.train(duty)
        except EngineCrashed:
            raise
        except TrainerError as error:
            # The weights are sound, so we follow the epoch to its end and save them before we stop.
            if self.failure is None:
                self._report(events.Trouble(f"step {duty.step} was not trained: {error}"))
            self.failure = self.failure if isinstance(error, NonFinite) else error
            trained = None
        if trained is None:
            self.exchange.announce(duty.height, Kind.ABSTAIN)
            return
        await self._intake.publish(duty.height, trained.payload)
        self._meter.trained(trained.loss, trained.seconds)
        self._meter.held_result(trained.tokens)
        timing = trained.seconds, trained.compute_seconds
        self._report(
            events.Trained(
                duty.step,
                *duty.batch,
                trained.loss,
                trained.tokens,
                *timing,
                trained.micro_batch,
                len(trained.payload),
                duty.rate,
            )
        )

    async def _fetch(self, announcement: Announcement) -> None:
        ledger, began = self.epoch.rounds.get(announcement.height), time.monotonic()
        if ledger and announcement.result and await self._intake.fetch(announcement):
            tokens = ledger.batches[announcement.sender].size * self.epoch.coordinator.llm.max_seq_len
            self._meter.held_result(tokens)
            wallet, size = str(Pubkey(announcement.sender)), announcement.result.size
            self._report(events.Received(ledger.step, wallet, tokens, size, time.monotonic() - began))

    async def _apply(self, duty: duties.Apply) -> None:
        began = time.monotonic()
        await self._bench.apply([self.exchange.payload(result) for result in duty.results], duty.rate)
        self.epoch.did_apply(duty)
        self._report(
            events.Applied(duty.step - 2, len(duty.results), duty.untrained, time.monotonic() - began)
        )

    def _witness(self) -> Witness:
        return self.epoch.witness(random_keys(self._random), random_keys(self._random))

    def _witnessed(self, step: int) -> None:
        if step > self._last_witnessed:
            self._last_witnessed = step
            self._meter.witnessed(step)
            self._report(events.Witnessed(step))
