"""The event loop's handle on training."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from trainer.data import IGNORED, Batch
from trainer.distro.payload import PayloadSchema, Result, write_header
from trainer.distro.settings import DistroSettings, as_float32
from trainer.engine.errors import NonFinite, OutOfMemory
from trainer.engine.fallback import leaner
from trainer.engine.pool import Pool
from trainer.engine.wire import Message
from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.models.folder import read_companions, read_config
from trainer.models.writer import write_side_files

T = TypeVar("T")

_PROBE_PASSES = 2  # the first warms the kernels up


@dataclass(frozen=True)
class Trained:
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


@dataclass(frozen=True)
class _Gradient:
    loss: float
    norm: float
    pass_seconds: list[list[float]]  # for each worker
    started: float  # attempts that ran out of memory came before this


class Engine:
    """Use it as `async with`. Calls run one at a time, in the order made.

    A call whose caller is cancelled still runs to its end, except for those that `cancel` stops.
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
        self.layout = layout
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._settings, self._clip_norm, self._seq_len, self._threads = settings, clip_norm, seq_len, threads
        self._config: dict[str, Any] = {}
        self._companions: dict[str, bytes] = {}
        self._pool = Pool()
        self._arranged = False
        self._arrangements = 0
        self._turn = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._stops: set[asyncio.Event] = (
            set()
        )  # one for each `train` or `compare` that is running or waiting

    async def __aenter__(self) -> Self:
        try:
            await self._pool.start(len(self.layout.devices), self.layout.machines, self._threads)
        except BaseException:
            await self._pool.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def load(self, folder: Path) -> None:
        """Load or replace the weights. The momentum is kept if the shapes are the same."""

        async def work() -> None:
            config = await asyncio.to_thread(read_config, folder)
            companions = await asyncio.to_thread(read_companions, folder)
            model: dict[str, Any] = {"config": config, "settings": asdict(self._settings)}
            found = (
                await self._call("inspect", folder=str(folder.absolute()), seq_len=self._seq_len, **model)
            )[0].fields
            self.shapes = {}  # a load that fails from here on leaves no model, rather than half of each
            await self._call("load", **model, **found)
            self.shapes = {name: tuple(shape) for name, shape in found["parameters"].items()}
            self._config, self._companions = config, companions

        await self._in_turn(work, needs_model=False)

    async def probe(self, samples_per_batch: int) -> Probe:
        """Time up to two micro batches on each worker and an encode, and scale up.

        Weights and momentum are unchanged. The figures are for `layout` as it is afterwards, perhaps leaner.
        """

        async def work() -> Probe:
            await self._call("reset_peak")
            samples = min(samples_per_batch, _PROBE_PASSES * self.layout.micro_batch * self.layout.data_ranks)
            batch = Batch(np.zeros((max(1, samples), self._seq_len), dtype=np.int32))
            gradient = await self._gradient(batch, 0.0, asyncio.Event())
            assert gradient is not None
            peak = max(reply.fields["peak_bytes"] for reply in await self._call("rehearse"))
            overhead = time.perf_counter() - gradient.started - max(map(sum, gradient.pass_seconds))
            share, micro_batch = self._share(len(batch)), self.layout.micro_batch
            whole_passes = max(1, share // micro_batch)
            fastest = max(min(seconds[:whole_passes]) for seconds in gradient.pass_seconds)
            passes = self._share(samples_per_batch) / min(share, micro_batch)
            return Probe(overhead + fastest * passes, peak, micro_batch)

        return await self._in_turn(work)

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
    ) -> Trained | None:
        """The batch's result, or None if cancelled. The momentum changes only when there is a result.

        `follows_last_result` says that the last result was for the round before, so that it is on its way to
        being applied and leaves the momentum now.
        """
        write_header(step, trainer_nonce, batch_id)  # what could be refused later is refused before any work
        lr, lookahead_lr, stop = as_float32(lr), as_float32(lookahead_lr), asyncio.Event()

        async def work() -> Trained | None:
            started = time.perf_counter()
            self._check_batch(batch)
            gradient = await self._gradient(batch, lookahead_lr, stop)
            if gradient is None or stop.is_set():
                await self._call("discard")
                return None
            if not math.isfinite(gradient.loss + gradient.norm):
                await self._call("discard")
                raise NonFinite(
                    f"step {step} gave a loss of {gradient.loss:g} and a gradient norm of {gradient.norm:g}: "
                    "if this goes on, check the device and the run's learning rate"
                )
            limit = self._clip_norm or 0.0
            scale = limit / (gradient.norm + 1e-6) if 0 < limit < gradient.norm else 1.0
            replies = await self._change(
                "encode", scale=scale, lr=lr, follows_last_result=follows_last_result
            )
            payload = await asyncio.to_thread(self._payload, replies, step, batch_id, trainer_nonce)
            compute_seconds, seconds = max(map(sum, gradient.pass_seconds)), time.perf_counter() - started
            return Trained(
                payload,
                gradient.loss,
                batch.input_ids.size,
                compute_seconds,
                seconds,
                self.layout.micro_batch,
            )

        return await self._stoppable(work, stop)

    async def compare(
        self, batches: tuple[Batch, Batch], payloads: Sequence[bytes]
    ) -> list[tuple[int, int]] | None:
        """For each payload, how many of its coefficients side with the one batch's gradient, and the other's.

        It changes neither weights nor momentum, and stops as `train` does.
        """
        stop = asyncio.Event()

        async def work() -> list[tuple[int, int]] | None:
            for batch, command in zip(batches, ("keep_support", "count_votes"), strict=True):
                self._check_batch(batch)
                if await self._gradient(batch, 0.0, stop) is None or stop.is_set():
                    await self._call("discard")
                    return None
                replies = await self._call(command, payloads)
            votes = np.sum([reply.fields["votes"] for reply in replies if reply.fields["votes"]], axis=0)
            return [(int(first), int(second)) for first, second in votes]

        return await self._stoppable(work, stop)

    def cancel(self) -> None:
        """Stop every `train` and `compare` that is running or waiting, at the next micro batch."""
        for stop in self._stops:
            stop.set()

    async def apply(self, payloads: Sequence[bytes], lr: float) -> None:
        """Step by the payloads. If one does not fit the model, this raises and changes nothing."""
        payloads = list(payloads)
        if payloads:
            await self._in_turn(lambda: self._change("apply", payloads, lr=as_float32(lr)))

    async def reset_momentum(self) -> None:
        await self._in_turn(lambda: self._call("reset_momentum"))

    async def save(self, folder: Path) -> None:
        """Write a float32 checkpoint into an existing, empty folder."""

        async def work() -> None:
            try:
                await asyncio.to_thread(write_side_files, folder, self._config, self._companions)
            except OSError as error:
                raise TrainerError(
                    f"cannot save the model in {str(folder)!r} ({error.strerror}): check that disk"
                ) from None
            await self._call("save", folder=str(folder.absolute()))

        await self._in_turn(work)

    def set_micro_batch(self, samples: int) -> None:
        self.layout = replace(self.layout, micro_batch=samples)

    def set_patience(self, seconds: float) -> None:
        """Take workers for hung, and crash, once a command that touches no files has taken this long."""
        self._pool.patience = seconds

    async def set_layout(self, layout: Layout) -> None:
        """Arrange the same devices another way, keeping the weights and the momentum."""
        if (layout.devices, layout.machines) != (self.layout.devices, self.layout.machines):
            raise TrainerError("a running engine cannot change its devices: start another")

        async def work() -> None:
            if self.shapes:
                await self._call("check_split", config=self._config, tensor=layout.tensor)
            self.layout, self._arranged = layout, False

        await self._in_turn(work, needs_model=False)

    async def _in_turn(self, work: Callable[[], Awaitable[T]], *, needs_model: bool = True) -> T:
        async def run() -> T:
            async with self._turn:
                if needs_model and not self.shapes:
                    raise TrainerError("the engine has no model: load one first")
                return await work()

        def forget(call: asyncio.Task[T]) -> None:
            self._calls.discard(call)
            if not call.cancelled():
                call.exception()  # its caller may have left

        call = asyncio.create_task(run())
        self._calls.add(call)
        call.add_done_callback(forget)
        return await asyncio.shield(call)

    async def _stoppable(self, work: Callable[[], Awaitable[T]], stop: asyncio.Event) -> T:
        self._stops.add(stop)
        try:
            return await self._in_turn(work)
        finally:
            stop.set()
            self._stops.discard(stop)

    async def _arrange(self) -> None:
        if self._arranged and not self._pool.interrupted:
            return
        self._arrangements += 1
        shared = {"layout": asdict(self.layout), "store": self._pool.store, "attempt": self._arrangements}
        try:
            await self._pool.call_each(
                [Message("arrange", shared | {"rank": r}) for r in range(self.layout.workers)]
            )
        except TrainerError as error:
            raise await self._pool.fail(str(error)) from None
        self._arranged, self._pool.interrupted = True, False

    async def _call(self, kind: str, blobs: Sequence[bytes] = (), **fields: Any) -> list[Message]:
        await self._arrange()
        return await self._pool.call(kind, blobs, **fields)

    async def _change(self, kind: str, blobs: Sequence[bytes] = (), **fields: Any) -> list[Message]:
        """A command that changes the state tensor by tensor, and so cannot be tried again."""
        try:
            return await self._call(kind, blobs, **fields)
        except OutOfMemory as error:
            raise await self._pool.fail(str(error)) from None

    async def _gradient(self, batch: Batch, lookahead_lr: float, stop: asyncio.Event) -> _Gradient | None:
        """Makes the layout leaner until the batch fits."""
        while not stop.is_set():
            await self._arrange()
            micro_batch = min(self.layout.micro_batch, self._share(len(batch)))
            try:
                return await self._attempt(batch, micro_batch, lookahead_lr, stop)
            except OutOfMemory:
                self.layout, self._arranged = leaner(replace(self.layout, micro_batch=micro_batch)), False
        return None

    async def _attempt(
        self, batch: Batch, micro_batch: int, lookahead_lr: float, stop: asyncio.Event
    ) -> _Gradient | None:
        async def relay() -> None:
            await stop.wait()
            self._pool.signal("cancel")

        started, targets = time.perf_counter(), batch.targets()
        predicted = max(1, int((targets != IGNORED).sum()))
        fields = {
            "seq_len": self._seq_len,
            "micro_batch": micro_batch,
            "passes": math.ceil(self._share(len(batch)) / micro_batch),
            "weight": 1 / predicted,
            "lookahead_lr": lookahead_lr,
        }
        shares = np.array_split(
            np.stack([batch.input_ids.astype(np.int32), targets]), self.layout.data_ranks, axis=1
        )
        commands = [Message("gradient", fields, [part.tobytes() for part in share]) for share in shares]
        relaying = asyncio.create_task(relay())
        try:
            replies = await self._pool.call_each([one for one in commands for _ in range(self.layout.tensor)])
        finally:
            relaying.cancel()
        if replies[0].kind == "cancelled":
            return None
        loss, squares = (sum(reply.fields[key] for reply in replies) for key in ("loss", "squares"))
        return _Gradient(
            loss / predicted, math.sqrt(squares), [reply.fields["seconds"] for reply in replies], started
        )

    def _share(self, samples: int) -> int:
        """The busiest worker's samples."""
        return math.ceil(samples / self.layout.data_ranks)

    def _check_batch(self, batch: Batch) -> None:
        inputs, targets = batch.input_ids, batch.targets()
        if inputs.shape[1:] != (self._seq_len,) or targets.shape != inputs.shape or not len(batch):
            raise TrainerError(
                f"a batch of shape {list(inputs.shape)} is not samples of {self._seq_len} tokens"
            )
        # On CUDA a token out of range would poison the process.
        vocabulary = self._config.get("vocab_size") or math.inf
        for tokens in (inputs, targets[targets != IGNORED]):
            if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocabulary:
                raise TrainerError(
                    "a batch holds a token beyond the model's vocabulary: check the run's data"
                )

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
