"""What a worker does for each of the engine's commands. All workers get the same one at the same time."""

import gc
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distro.payload import PayloadSchema
from trainer.distro.score import count_votes
from trainer.distro.settings import DistroSettings
from trainer.engine.messages import Message
from trainer.engine.worker import memory
from trainer.engine.worker.loss import log_probs
from trainer.engine.worker.model import ShardedModel
from trainer.engine.worker.optimizer import OptimizerShard, assign_owners
from trainer.engine.worker.process_groups import ProcessGroups
from trainer.engine.worker.tensor_parallel import plan_splits
from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.models.build import check_length, meta_model
from trainer.models.weights import Weights, find_weights
from trainer.models.writer import write_weights

Listing = dict[str, list[int]]  # shapes, as JSON carries them


class Commands:
    """Only rank 0 touches files, since other machines need not have them."""

    _team: ProcessGroups
    _state: OptimizerShard
    _inspected: Weights
    _loaded: Weights  # a save uses the names that these were stored under

    def __init__(self, cancelled: threading.Event, store_socket: int | None) -> None:
        self._cancelled = cancelled
        self._store_socket = store_socket
        self._store: Any = None
        self._config: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._owners: dict[str, int] = {}
        self._buffers: dict[str, Tensor] = {}
        self._compute: ShardedModel | None = None
        self._current: set[str] = set()  # the compute copy's tensors that equal their masters
        self._gradients: dict[str, Tensor] = {}
        self._support: dict[str, Tensor] = {}  # on the host, so it outlasts a new arrangement

    def perform(self, command: Message) -> Message:
        blobs = {"blobs": command.blobs} if command.blobs else {}
        reply: Message | None = getattr(self, f"do_{command.kind}")(**command.fields, **blobs)
        return reply or Message("done")

    def interrupt(self) -> None:
        if hasattr(self, "_team"):
            self._team.interrupt()

    def do_arrange(
        self, rank: int, layout: dict[str, Any], store: tuple[str, int] | None, attempt: int
    ) -> None:
        """Form the process groups anew, and drop all that a failed command may have left behind."""
        self._drop_compute()
        if hasattr(self, "_team"):
            self._team.disband()
        if store is not None and self._store is None:
            self._store = dist.TCPStore(  # type: ignore[attr-defined]
                *store, is_master=rank == 0, wait_for_workers=False, master_listen_fd=self._store_socket
            )
        meeting = None if self._store is None else dist.PrefixStore(str(attempt), self._store)  # type: ignore[attr-defined]
        self._team = ProcessGroups(Layout(**layout), rank, meeting)
        memory.reset_peak(self._team.device)  # or a probe would report the attempt that did not fit

    def do_check_split(self, config: dict[str, Any], tensor: int) -> None:
        plan_splits(meta_model(config), tensor)

    def do_inspect(
        self, folder: str, seq_len: int, config: dict[str, Any], settings: dict[str, Any]
    ) -> Message | None:
        """Refuse a folder that cannot be trained, while the old weights are still whole."""
        if self._team.rank:
            return None
        model = meta_model(config)
        self._inspected = find_weights(Path(folder), model)
        check_length(model, seq_len)
        plan_splits(model, self._team.layout.tensor)
        shapes = {name: source.shape for name, source in self._inspected.parameters.items()}
        PayloadSchema(shapes, DistroSettings(**settings))
        buffers = {name: source.shape for name, source in self._inspected.buffers.items()}
        vocabulary = len(model.get_input_embeddings().get_parameter("weight"))
        return Message("done", {"parameters": shapes, "buffers": buffers, "vocabulary": vocabulary})

    def do_load(
        self, config: dict[str, Any], settings: dict[str, Any], parameters: Listing, buffers: Listing
    ) -> None:
        team = self._team
        shapes = {name: tuple(shape) for name, shape in parameters.items()}
        if config != self._config or buffers:
            self._drop_compute()
        self._config = config
        self._current.clear()
        if team.rank == 0:
            self._loaded = self._inspected
        if shapes != self._shapes:
            self._shapes = {}
            vars(self).pop("_state", None)  # free the old before making the new
            self._owners = assign_owners(shapes, team.size)
            owned = [name for name in shapes if self._owners[name] == team.rank]
            self._state = OptimizerShard(shapes, owned, DistroSettings(**settings), team.device, self._home())
            self._shapes = shapes
        for name, owner in self._owners.items():
            if team.rank == 0 and owner == 0:
                self._state.master[name].copy_(self._inspected.parameters[name].read())
            elif team.rank == 0:
                team.send(self._inspected.parameters[name].read(), owner)
            elif team.rank == owner:
                self._state.master[name].copy_(team.receive(shapes[name], 0))
        self._buffers = {}
        for name, shape in buffers.items():
            self._buffers[name] = torch.empty(shape) if team.rank else self._inspected.buffers[name].read()
            team.broadcast(self._buffers[name], 0)
        self._built()

    def do_gradient(
        self,
        shapes: list[list[int]],
        passes: int,
        weight: float,
        lookahead_lr: float,
        blobs: Sequence[bytes],
    ) -> Message:
        """Leave the whole batch's gradient with each tensor's owner. Nothing that lasts is changed."""
        team, compute = self._team, self._built()
        self._gradients.clear()
        self._current.clear()
        for name in self._owners:
            self._refresh(compute, name, lookahead_lr)
        sizes = [rows * width for rows, width in shapes]
        inputs, targets = (torch.split(self._tokens(blob), sizes) for blob in blobs)
        compute.start_gradient()
        loss, seconds = 0.0, []
        for number in range(passes):
            if self._stopped():
                compute.drop_gradient()
                return Message("cancelled")
            started = time.perf_counter()
            if number < len(shapes):
                shape = shapes[number]
                loss += float(
                    compute.add_gradient(inputs[number].view(shape), targets[number].view(shape), weight)
                )
            elif team.layout.shards > 1:  # the other shards need ours: take part, with a weight of zero
                compute.add_gradient(self._filler(), self._filler(), 0.0)
            team.synchronize()
            seconds.append(time.perf_counter() - started)
        self._collect(compute)
        # Row by row first: one float32 sum over a whole embedding table loses digits.
        norms = [gradient.norm(dim=-1).norm() for gradient in self._gradients.values()]
        squares = math.fsum(norm * norm for norm in torch.stack(norms).tolist()) if norms else 0.0
        return Message(
            "done", {"loss": 0.0 if team.tensor_rank else loss, "squares": squares, "seconds": seconds}
        )

    def do_predict(self, shape: list[int], blobs: Sequence[bytes]) -> Message:
        """At each position, the next token's log-probability and the likeliest token."""
        compute, tokens = self._built(), self._tokens(blobs[0]).view(shape)
        for name in self._owners:
            if name not in self._current:
                if self._stopped():
                    return Message("cancelled")
                self._refresh(compute, name, 0.0)
                self._current.add(name)
        inputs = tokens if len(tokens) else self._filler()  # the others wait for us at every layer
        if (logits := compute.logits(inputs, self._stopped)) is None or self._stopped():
            return Message("cancelled")
        found = log_probs(logits, inputs.roll(-1, dims=1)), logits.argmax(-1).int()
        return Message("done", {}, [array[: len(tokens)].cpu().numpy().tobytes() for array in found])

    def do_encode(self, scale: float, lr: float, follows_last_result: bool) -> Message:
        if scale != 1 and self._gradients:
            torch._foreach_mul_(list(self._gradients.values()), scale)
        sent, blobs = self._state.encode(self._gradients, lr, follows_last_result), []
        self._gradients.clear()
        for result in sent.values():
            blobs += [result.indices.astype(np.uint16).tobytes(), result.values.tobytes()]
        return Message("done", {"names": list(sent)}, blobs)

    def do_keep_support(self, blobs: Sequence[bytes]) -> None:
        self._support = self._state.support(self._gradients, blobs)
        self._gradients.clear()

    def do_count_votes(self, blobs: Sequence[bytes]) -> Message:
        second = self._state.support(self._gradients, blobs)
        votes = count_votes((self._support[name], second[name]) for name in second)
        self.do_discard()
        return Message("done", {"votes": votes})

    def do_discard(self) -> None:
        self._support.clear()
        self._gradients.clear()

    def do_reset_peak(self) -> None:
        memory.reset_peak(self._team.device)

    def do_rehearse(self) -> Message:
        for name in list(self._gradients):
            self._state.rehearse(name, self._gradients.pop(name))
        return Message("done", {"peak_bytes": memory.peak_bytes(self._team.device)})

    def do_apply(self, lr: float, blobs: Sequence[bytes]) -> None:
        self._current.clear()
        self._state.apply(blobs, lr)
        self._team.synchronize()

    def do_reset_momentum(self) -> None:
        self._state.reset_momentum()

    def do_save(self, folder: str) -> None:
        team = self._team
        if team.rank:
            for name in sorted(self._state.master):
                team.send(self._state.master[name], 0)
            return

        sources = dict(sorted((self._loaded.parameters | self._loaded.buffers).items()))
        shapes = {part.key: part.shape for source in sources.values() for part in source.parts}
        data = (
            row.data
            for name, source in sources.items()
            for row in self._fetch(name).reshape(len(source.parts), -1).numpy()
        )
        try:
            write_weights(Path(folder), shapes, data)
        except OSError as error:
            raise TrainerError(
                f"cannot save the model in {folder!r} ({error.strerror}): check that disk"
            ) from None

    def _fetch(self, name: str) -> Tensor:
        if name in self._buffers:
            return self._buffers[name]
        if owner := self._owners[name]:
            return self._team.receive(self._shapes[name], owner)
        return self._state.master[name].cpu()

    def _stopped(self) -> bool:
        self._team.synchronize()  # or the device would still have work queued when we have stopped
        return self._team.anyone(self._cancelled.is_set())

    def _tokens(self, blob: bytes) -> Tensor:
        return torch.from_numpy(np.frombuffer(blob, np.int32).astype(np.int64)).to(self._team.device)

    def _filler(self) -> Tensor:
        return torch.zeros(1, 1, dtype=torch.int64, device=self._team.device)

    def _refresh(self, compute: ShardedModel, name: str, lookahead_lr: float) -> None:
        team, owner = self._team, self._owners[name]
        if owner == team.rank:
            whole = self._state.look_ahead(name, lookahead_lr, team.dtype)
        else:
            whole = torch.empty(self._shapes[name], dtype=team.dtype, device=team.device)
        team.broadcast(whole, owner)
        compute.assign(name, whole)

    def _collect(self, compute: ShardedModel) -> None:
        for name, owner in self._owners.items():
            gradient = compute.take_gradient(name)
            self._team.sum_onto(gradient, owner)
            if owner == self._team.rank:
                self._gradients[name] = gradient.cpu() if self._team.layout.host_gradients else gradient

    def _built(self) -> ShardedModel:
        if self._compute is None:
            self._state.move(self._home())
            self._compute = ShardedModel(self._config, self._buffers, self._team)
        return self._compute

    def _drop_compute(self) -> None:
        self._compute = None
        self._current.clear()
        self._gradients.clear()
        gc.collect()  # a model and its hooks are a cycle
        torch.cuda.empty_cache()

    def _home(self) -> torch.device:
        return torch.device("cpu") if self._team.layout.host_state else self._team.device
