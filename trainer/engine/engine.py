"""The event loop's handle on training."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from trainer.data import IGNORED, Batch
from trainer.distro.payload import PayloadSchema, Result, write_header
from trainer.distro.settings import DistroSettings, as_float32
from trainer.engine.driver.call_queue import CallQueue
from trainer.engine.driver.crew import Crew
from trainer.engine.driver.inference import Reading, Score, read
from trainer.engine.driver.train_step import gradient_of
from trainer.engine.errors import NonFinite
from trainer.engine.messages import Message
from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.models.folder import read_companions, read_config
from trainer.models.writer import write_side_files

_PROBE_PASSES = 2  # the first warms the kernels up


@dataclass(frozen=True)
class StepResult:
    payload: bytes
    loss: float  # mean over the predicted tokens
    tokens: int  # in the batch: samples x seq_len
    compute_seconds: float  # in forward and backward passes, on the busiest worker
    seconds: float
    micro_batch: int


@dataclass(frozen=True)
class Probe:
    seconds: float  # that `train` should take for the whole batch
    peak_bytes: int  # on the fullest worker
    micro_batch: int


class Engine:
    """Use it as `async with`. Calls run one at a time, in the order made.

    A call whose caller is cancelled still runs to its end, except for those that `cancel` stops.
    `score` and `next_token` are idle work: they wait for all other calls, and give way to any that follows.
    """

    def __init__(
        self,
        layout: Layout,
        settings: DistroSettings,
        clip_norm: float | None,
        seq_len: int,
        *,
        threads: int | None = None,
    ) -> None:
        """`threads` is for each worker. By default they share the cores; OMP_NUM_THREADS caps it."""
        self.seq_len = seq_len
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._settings, self._clip_norm, self._threads = settings, clip_norm, threads
        self._config: dict[str, Any] = {}
        self._companions: dict[str, bytes] = {}
        self._vocabulary = 0
        self._crew = Crew(layout)
        self._turns = CallQueue()

    @property
    def layout(self) -> Layout:
        return self._crew.layout

    async def __aenter__(self) -> Self:
        try:
            await self._crew.pool.start(len(self.layout.devices), self.layout.machines, self._threads)
        except BaseException:
            await self._crew.pool.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._crew.pool.close()
        await self._turns.finish()

    async def load(self, folder: Path) -> None:
        """Load or replace the weights. The momentum is kept if the shapes are the same."""

        async def work() -> None:
            config = await asyncio.to_thread(read_config, folder)
            companions = await asyncio.to_thread(read_companions, folder)
            model: dict[str, Any] = {"config": config, "settings": asdict(self._settings)}
            place = str(folder.absolute())
            found = (await self._crew.call("inspect", folder=place, seq_len=self.seq_len, **model))[0].fields
            self.shapes = {}  # a load that fails from here on leaves no model, rather than half of each
            await self._crew.call("load", **model, parameters=found["parameters"], buffers=found["buffers"])
            self.shapes = {name: tuple(shape) for name, shape in found["parameters"].items()}
            self._config, self._companions, self._vocabulary = config, companions, found["vocabulary"]

        await self._turns.take(work)

    async def probe(self, samples_per_batch: int) -> Probe:
        """Time up to two micro batches on each worker and an encode, and scale up.

        Weights and momentum are unchanged. The figures are for `layout` as it is afterwards, perhaps leaner.
        """

        async def work() -> Probe:
            self._require_model()
            await self._crew.call("reset_peak")
            samples = min(samples_per_batch, _PROBE_PASSES * self.layout.micro_batch * self.layout.data_ranks)
            batch = Batch(np.zeros((max(1, samples), self.seq_len), dtype=np.int32))
            gradient = await gradient_of(self._crew, batch, 0.0, asyncio.Event())
            assert gradient is not None
            peak = max(reply.fields["peak_bytes"] for reply in await self._crew.call("rehearse"))
            overhead = time.perf_counter() - gradient.started - gradient.compute_seconds
            share, micro_batch = self._crew.share(len(batch)), self.layout.micro_batch
            whole_passes = max(1, share // micro_batch)
            fastest = max(min(seconds[:whole_passes]) for seconds in gradient.pass_seconds)
            passes = self._crew.share(samples_per_batch) / min(share, micro_batch)
            return Probe(overhead + fastest * passes, peak, micro_batch)

        return await self._turns.take(work)

    async def train(
        self,
        batch: Batch,
        *,
        step: int,
        batch_id: tuple[int, int],
        trainer_nonce: int,
        lr: float,
        lookahead_lr: float,
        follows_last_result: bool,
    ) -> StepResult | None:
        """The batch's result, or None if cancelled. The momentum changes only when there is a result.

        `follows_last_result` says that the last result was for the round before, so that it is on its way to
        being applied and leaves the momentum now.
        """
        write_header(step, trainer_nonce, batch_id)  # what could be refused later is refused before any work
        lr, lookahead_lr = as_float32(lr), as_float32(lookahead_lr)

        async def work(stop: asyncio.Event) -> StepResult | None:
            started = time.perf_counter()
            self._check_batch(batch)
            gradient = await gradient_of(self._crew, batch, lookahead_lr, stop)
            if gradient is None or stop.is_set():
                await self._crew.call("discard")
                return None
            if not math.isfinite(gradient.loss + gradient.norm):
                await self._crew.call("discard")
                raise NonFinite(
                    f"step {step} gave a loss of {gradient.loss:g} and a gradient norm of {gradient.norm:g}: "
                    "if this goes on, check the device and the run's learning rate"
                )
            limit = self._clip_norm or 0.0
            scale = limit / (gradient.norm + 1e-6) if 0 < limit < gradient.norm else 1.0
            replies = await self._crew.change(
                "encode", scale=scale, lr=lr, follows_last_result=follows_last_result
            )
            payload = await asyncio.to_thread(self._payload, replies, step, batch_id, trainer_nonce)
            compute_seconds, seconds = gradient.compute_seconds, time.perf_counter() - started
            return StepResult(
                payload,
                gradient.loss,
                batch.input_ids.size,
                compute_seconds,
                seconds,
                self.layout.micro_batch,
            )

        return await self._turns.take_stoppable(work)

    async def compare(
        self, batches: tuple[Batch, Batch], payloads: Sequence[bytes]
    ) -> list[tuple[int, int]] | None:
        """For each payload, how many of its coefficients side with the one batch's gradient, and the other's.

        It changes neither weights nor momentum, and stops as `train` does.
        """

        async def work(stop: asyncio.Event) -> list[tuple[int, int]] | None:
            for batch, command in zip(batches, ("keep_support", "count_votes"), strict=True):
                self._check_batch(batch)
                if await gradient_of(self._crew, batch, 0.0, stop) is None or stop.is_set():
                    await self._crew.call("discard")
                    return None
                replies = await self._crew.call(command, payloads)
            votes = np.sum([reply.fields["votes"] for reply in replies if reply.fields["votes"]], axis=0)
            return [(int(first), int(second)) for first, second in votes]

        return await self._turns.take_stoppable(work)

    async def score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Score] | None:
        """How likely each sequence's tokens are from its start on, under the weights with no lookahead.

        None if it gave way, or there is no model.
        """
        if any(not 0 < start < len(one) for one, start in zip(sequences, starts, strict=True)):
            raise TrainerError("a scored sequence needs a token before its start, and one from there on")
        if (readings := await self._read(sequences)) is None:
            return None
        return [reading.score(start) for reading, start in zip(readings, starts, strict=True)]

    async def next_token(self, tokens: Sequence[int]) -> int | None:
        """The likeliest token to follow, or None as for `score`."""
        readings = await self._read([tokens])
        return None if readings is None else int(readings[0].likeliest[-1])

    def cancel(self) -> None:
        """Stop every `train` and `compare` that is running or waiting, at the next micro batch."""
        self._turns.stop()

    async def apply(self, payloads: Sequence[bytes], lr: float) -> None:
        """Step by the payloads. If one does not fit the model, this raises and changes nothing."""
        payloads = list(payloads)

        async def work() -> None:
            self._require_model()
            await self._crew.change("apply", payloads, lr=as_float32(lr))

        if payloads:
            await self._turns.take(work)

    async def reset_momentum(self) -> None:
        async def work() -> None:
            self._require_model()
            await self._crew.call("reset_momentum")

        await self._turns.take(work)

    async def save(self, folder: Path) -> None:
        """Write a float32 checkpoint into an existing, empty folder."""

        async def work() -> None:
            self._require_model()
            try:
                await asyncio.to_thread(write_side_files, folder, self._config, self._companions)
            except OSError as error:
                raise TrainerError(
                    f"cannot save the model in {str(folder)!r} ({error.strerror}): check that disk"
                ) from None
            await self._crew.call("save", folder=str(folder.absolute()))

        await self._turns.take(work)

    def set_micro_batch(self, samples: int) -> None:
        self._crew.layout = replace(self.layout, micro_batch=samples)

    def set_timeout(self, seconds: float) -> None:
        """Take workers for hung, and crash, once a command that touches no files has taken this long."""
        self._crew.pool.patience = seconds

    async def set_layout(self, layout: Layout) -> None:
        """Arrange the same devices another way, keeping the weights and the momentum."""
        if (layout.devices, layout.machines) != (self.layout.devices, self.layout.machines):
            raise TrainerError("a running engine cannot change its devices: start another")

        async def work() -> None:
            if self.shapes:
                await self._crew.call("check_split", config=self._config, tensor=layout.tensor)
            self._crew.rearrange(layout)

        await self._turns.take(work)

    async def _read(self, sequences: Sequence[Sequence[int]]) -> list[Reading] | None:
        async def work(stop: asyncio.Event) -> list[Reading] | None:
            if not self.shapes:
                return None
            for sequence in sequences:
                if not 0 < len(sequence) <= self.seq_len:
                    raise TrainerError(f"a sequence has {len(sequence)} tokens: give 1 to {self.seq_len}")
                if not self._in_vocabulary(sequence):
                    raise TrainerError("a token is beyond the model's vocabulary: use the model's tokenizer")
            return await read(self._crew, sequences, stop)

        return await self._turns.take_when_idle(work)

    def _require_model(self) -> None:
        if not self.shapes:
            raise TrainerError("the engine has no model: load one first")

    def _in_vocabulary(self, tokens: ArrayLike) -> bool:
        # On CUDA a token out of range would poison the process.
        array = np.asarray(tokens)
        return bool(not array.size or 0 <= array.min() <= array.max() < self._vocabulary)

    def _check_batch(self, batch: Batch) -> None:
        self._require_model()
        inputs, targets = batch.input_ids, batch.targets()
        if inputs.shape[1:] != (self.seq_len,) or targets.shape != inputs.shape or not len(batch):
            raise TrainerError(
                f"a batch of shape {list(inputs.shape)} is not samples of {self.seq_len} tokens"
            )
        if not (self._in_vocabulary(inputs) and self._in_vocabulary(targets[targets != IGNORED])):
            raise TrainerError("a batch holds a token beyond the model's vocabulary: check the run's data")

    def _payload(self, replies: Sequence[Message], step: int, batch_id: tuple[int, int], nonce: int) -> bytes:
        schema, results = PayloadSchema(self.shapes, self._settings), {}
        for reply in replies:
            for name, indices, values in zip(
                reply.fields["names"], reply.blobs[::2], reply.blobs[1::2], strict=True
            ):
                shape = -1, schema.chunkings[name].kept
                results[name] = Result(
                    np.frombuffer(indices, np.uint16).reshape(shape),
                    np.frombuffer(values, np.float32).reshape(shape),
                )
        return schema.write(results, step=step, batch=batch_id, trainer_nonce=nonce)
