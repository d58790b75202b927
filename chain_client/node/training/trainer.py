"""The engine, its plan and its data, kept in line with what the run asks for."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from solders.keypair import Keypair

from chain_client.concurrency import Signal, in_daemon_thread
from chain_client.node import events
from chain_client.node.checkpoint.manager import StartingWeights
from chain_client.node.settings import Settings
from chain_client.node.training import run_config
from chain_client.node.training.data_loader import DataLoader
from chain_client.protocol import duties
from chain_client.protocol.assignment import BatchId, batch_size, data_index_for_step
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.model import PreprocessedData
from chain_client.protocol.state import InstanceState
from trainer.data.retry import DataUnavailable
from trainer.distro.payload import PayloadSchema
from trainer.engine import Engine, StepResult
from trainer.models.folder import CONFIG
from trainer.parallelism import Job, Machine, ModelShape, NoPlan, discover, plan, record_probe
from trainer.parallelism.estimate import describe
from trainer.parallelism.table import TABLE_NAME

_HUNG_AFTER_ROUNDS = 10
_HUNG_AFTER_SECONDS = 600  # at the least


class LocalTrainer:
    engine: Engine
    schema: PayloadSchema

    def __init__(self, me: bytes, identity: Keypair, settings: Settings, report: events.Report) -> None:
        self._me, self._settings, self._report = me, settings, report
        self.weights: StartingWeights | None = None  # those that the engine last loaded, once it is ready
        self.revision = 0  # counts the changes to them
        self.changed = Signal()  # of either
        self._machine: Machine = discover(settings.device)  # once: later, our own workers hold the memory
        self._running = AsyncExitStack()
        self._built_for: object = None
        self._job: Job | None = None
        self._probed: Job | None = None
        self._tables: dict[ModelShape, Path] = {}  # found beside a model; its snapshots have none
        self._feed = DataLoader(settings.policy, identity)
        self._loaded: bytes | None = None  # the hash of the engine's weights, until a step changes them
        self._origin = b""
        self._batches_started = 0

    async def arrange(self, state: InstanceState, config: Path) -> None:
        """Plan for the model in `config`, open the data, and have workers running."""
        llm, wanted = (
            state.coordinator.llm,
            await in_daemon_thread(run_config.job_for, state, self._me, config),
        )
        await self._open_data(state, wanted.model.vocab_size)
        optimizer, clip_norm = run_config.optimizer_of(llm)
        purpose = (wanted.model, wanted.seq_len, optimizer, clip_norm)
        if purpose == self._built_for and wanted == self._job:
            return
        if (beside := config.with_name(TABLE_NAME)).exists():
            self._tables[wanted.model] = beside
        table = self._settings.parallelism_table or self._tables.get(wanted.model)
        try:
            chosen = plan(wanted, self._machine, self._settings.pins, table)
        except NoPlan as refusal:
            if purpose != self._built_for:
                raise
            # The share has grown. The layout still fits, and the clients that left may come back.
            self._report(events.Trouble(str(refusal)))
            self._job = self._probed = wanted
            return
        self._report(events.Planned(chosen.summary, chosen.notes))
        if purpose == self._built_for and chosen.layout.devices == self.engine.layout.devices:
            await self.engine.set_layout(chosen.layout)
        else:
            await self.close()
            engine = Engine(
                chosen.layout,
                optimizer,
                clip_norm,
                wanted.seq_len,
                threads=self._threads(chosen.layout.devices),
            )
            self.engine = await self._running.enter_async_context(engine)
        self._built_for, self._job = purpose, wanted
        self._expect_rounds_of(wanted.deadline or 0)

    async def load(self, state: InstanceState, weights: StartingWeights) -> None:
        await self.arrange(state, weights.folder / CONFIG)
        if weights.hash != self._loaded:
            self._loaded = None
            self._hold(None)
            await self.engine.load(weights.folder)
            self.revision += 1
            self.schema = PayloadSchema(self.engine.shapes, run_config.optimizer_of(state.coordinator.llm)[0])
            self._loaded = weights.hash
            self._report(events.Loaded(str(weights.folder), weights.hash.hex()))
        if self._origin and self._origin != weights.origin:  # another model's momentum is noise
            await self.engine.reset_momentum()
        self._origin = weights.origin
        if self._job and self._job != self._probed:
            await self._probe(self._job)
        self._hold(weights)

    def prefetch(self, epoch: Epoch) -> None:
        """Start reading our batch of the round that has just begun."""
        ledger = epoch.rounds.get(epoch.height)
        if ledger is None or (batch := ledger.batches.get(self._me)) is None:
            return
        self._feed.prefetch(batch)
        if len(ledger.members) == 1:  # then the next step is all ours, whatever its seed
            coordinator, first = epoch.coordinator, batch.last + 1
            size = batch_size(coordinator.config, first * coordinator.llm.max_seq_len)
            self._feed.prefetch(BatchId(first, first + size - 1))

    async def train(self, duty: duties.Train) -> StepResult | None:
        try:
            batch = await self._feed.read(duty.batch)
        except DataUnavailable as outage:
            self._report(events.Trouble(f"step {duty.step} was not trained: {outage}"))
            return None
        nonce, self._batches_started = self._batches_started, self._batches_started + 1
        return await self.engine.train(
            batch,
            step=duty.step,
            batch_id=duty.batch,
            trainer_nonce=nonce,
            lr=duty.rate,
            lookahead_lr=duty.lookahead_rate,
            follows_last_result=duty.follows_last_result,
        )

    async def compare(
        self, batches: tuple[BatchId, BatchId], payloads: Sequence[bytes]
    ) -> list[tuple[int, int]] | None:
        one, other = [await self._feed.read(batch) for batch in batches]
        return await self.engine.compare((one, other), payloads)

    async def same_samples(self, *batches: BatchId) -> bool:
        """Whether the batches hold the same tokens, in any order and number."""
        contents = [await self._feed.read(batch) for batch in batches]
        return len({frozenset(sample.tobytes() for sample in one.input_ids) for one in contents}) == 1

    async def apply(self, payloads: Sequence[bytes], rate: float) -> None:
        self._loaded = None
        await self.engine.apply(payloads, rate)
        self.revision += 1
        self.changed.notify()

    def saved_as(self, weights_hash: bytes) -> None:
        self._loaded = weights_hash

    async def close(self) -> None:
        """Stop the workers. The next `arrange` starts new ones."""
        self._built_for = self._loaded = self._probed = None
        self._hold(None)
        await self._running.aclose()

    def _hold(self, weights: StartingWeights | None) -> None:
        self.weights = weights
        self.changed.notify()

    def _threads(self, devices: Sequence[str]) -> int:
        return max(1, self._machine.cpu_threads // len(devices))

    def _expect_rounds_of(self, seconds: float) -> None:
        self.engine.set_timeout(max(_HUNG_AFTER_SECONDS, _HUNG_AFTER_ROUNDS * seconds))

    async def _probe(self, work: Job) -> None:
        planned, probe = self.engine.layout, await self.engine.probe(work.samples)
        self._probed = work
        self._expect_rounds_of(max(work.deadline or 0, probe.seconds))
        if self.engine.layout != planned:
            self._report(events.Notice(f"the plan ran out of memory; using {describe(self.engine.layout)}"))
        record_probe(work, self._machine, self.engine.layout, probe.seconds, probe.peak_bytes)
        self._report(events.Probed(work.samples, probe.seconds, probe.peak_bytes, probe.micro_batch))
        if work.deadline and probe.seconds > work.deadline:
            self._report(
                events.Trouble(
                    f"a batch takes about {probe.seconds:.0f} s here, and a round allows "
                    f"{work.deadline:.0f} s: late results are not counted, so use faster devices"
                )
            )

    async def _open_data(self, state: InstanceState, vocab_size: int) -> None:
        config, llm, is_first = state.coordinator.config, state.coordinator.llm, self._job is None
        self._feed.choose(llm, vocab_size)
        try:
            held = await self._feed.length()
        except DataUnavailable as outage:
            if is_first:
                raise
            self._report(events.Trouble(f"the data will be opened when a batch needs it: {outage}"))
            return
        if is_first and held < (needed := data_index_for_step(config, llm.max_seq_len, config.total_steps)):
            wraps = isinstance(llm.data_location, PreprocessedData)
            outcome = (
                "samples will be used again" if wraps else "training will stop early unless more is added"
            )
            steps = config.total_steps - 1
            message = f"the data has {held:,} samples, and the run's {steps:,} steps need {needed:,}"
            self._report((events.Notice if wraps else events.Trouble)(f"{message}: {outcome}"))
