"""The engine, its plan and its data, kept in line with what the run asks for."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from chain_client.node import events, job
from chain_client.node.custody import Weights
from chain_client.node.settings import Settings
from chain_client.protocol import duties
from chain_client.protocol.assignment import BatchId, data_index_for_step
from chain_client.protocol.state import InstanceState
from trainer.data import Samples
from trainer.distro.payload import PayloadSchema
from trainer.engine import Engine, Trained
from trainer.models.folder import CONFIG
from trainer.parallelism import Job, Machine, ModelShape, NoPlan, discover, plan, record_probe
from trainer.parallelism.estimate import describe
from trainer.parallelism.table import TABLE_NAME

_HUNG_AFTER_ROUNDS = 10
_HUNG_AFTER_SECONDS = 600  # at the least


class Workbench:
    engine: Engine
    schema: PayloadSchema

    def __init__(self, me: bytes, settings: Settings, report: events.Report) -> None:
        self._me, self._settings, self._report = me, settings, report
        self._machine: Machine = discover(settings.device)  # once: later, our own workers hold the memory
        self._running = AsyncExitStack()
        self._built_for: object = None
        self._job: Job | None = None
        self._probed: Job | None = None
        self._tables: dict[ModelShape, Path] = {}  # found beside a model; its snapshots have none
        self._samples: Samples
        self._loaded: bytes | None = None  # the hash of the engine's weights, until a step changes them
        self._origin = b""
        self._batches_started = 0

    async def arrange(self, state: InstanceState, config: Path) -> None:
        """Plan for the model in `config`, open the data, and have workers running."""
        llm, wanted = state.coordinator.llm, job.job_for(state, self._me, config)
        self._samples = await asyncio.to_thread(
            job.open_samples, llm, wanted.model.vocab_size, self._settings.trust
        )
        optimizer, clip_norm = job.optimizer_of(llm)
        purpose = (wanted.model, wanted.seq_len, optimizer, clip_norm)
        if purpose == self._built_for and wanted == self._job:
            return
        if self._job is None:
            self._warn_of_short_data(state)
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

    async def load(self, state: InstanceState, weights: Weights) -> None:
        await self.arrange(state, weights.folder / CONFIG)
        if weights.hash != self._loaded:
            self._loaded = None
            await self.engine.load(weights.folder)
            self.schema = PayloadSchema(self.engine.shapes, job.optimizer_of(state.coordinator.llm)[0])
            self._loaded = weights.hash
            self._report(events.Loaded(str(weights.folder), weights.hash.hex()))
        if self._origin and self._origin != weights.origin:  # another model's momentum is noise
            await self.engine.reset_momentum()
        self._origin = weights.origin
        if self._job and self._job != self._probed:
            await self._probe(self._job)

    async def train(self, duty: duties.Train) -> Trained | None:
        nonce, self._batches_started = self._batches_started, self._batches_started + 1
        return await self.engine.train(
            await asyncio.to_thread(self._samples.read, *duty.batch),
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
        one, other = [await asyncio.to_thread(self._samples.read, *batch) for batch in batches]
        return await self.engine.compare((one, other), payloads)

    async def same_samples(self, *batches: BatchId) -> bool:
        """Whether the batches hold the same tokens, in any order and number."""

        def distinct(batch: BatchId) -> frozenset[bytes]:
            return frozenset(sample.tobytes() for sample in self._samples.read(*batch).input_ids)

        return len({await asyncio.to_thread(distinct, batch) for batch in batches}) == 1

    async def apply(self, payloads: Sequence[bytes], rate: float) -> None:
        self._loaded = None
        await self.engine.apply(payloads, rate)

    def saved_as(self, weights_hash: bytes) -> None:
        self._loaded = weights_hash

    async def close(self) -> None:
        """Stop the workers. The next `arrange` starts new ones."""
        self._built_for = self._loaded = self._probed = None
        await self._running.aclose()

    def _threads(self, devices: Sequence[str]) -> int:
        return max(1, self._machine.cpu_threads // len(devices))

    def _expect_rounds_of(self, seconds: float) -> None:
        self.engine.set_patience(max(_HUNG_AFTER_SECONDS, _HUNG_AFTER_ROUNDS * seconds))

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

    def _warn_of_short_data(self, state: InstanceState) -> None:
        config = state.coordinator.config
        needed = data_index_for_step(config, state.coordinator.llm.max_seq_len, config.total_steps)
        if len(self._samples) < needed:
            self._report(
                events.Trouble(
                    f"the data has {len(self._samples):,} samples, and the run's {config.total_steps:,} "
                    f"steps need {needed:,}: training will stop early unless more is added"
                )
            )
