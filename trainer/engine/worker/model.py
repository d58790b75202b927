"""A worker's part of the compute copy: the model that runs forward and backward, in bfloat16 where it can.

Its weights are overwritten from the master weights before every step, so after a failure it is just rebuilt.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from trainer.engine.worker.loss import cross_entropy
from trainer.engine.worker.process_groups import ProcessGroups
from trainer.engine.worker.tensor_parallel import plan_splits, split_model
from trainer.models.build import allocate, empty_model


class _ForwardStopped(Exception):
    pass


class ShardedModel:
    def __init__(
        self, config: Mapping[str, Any], buffers: Mapping[str, Tensor], groups: ProcessGroups
    ) -> None:
        self._groups = groups
        model = empty_model(config, groups.dtype)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._splits = plan_splits(model, groups.layout.tensor)
        self._end_pass: Callable[[], None] = lambda: None
        if groups.tensor_group is not None:
            self._end_pass = split_model(model, self._splits, groups.tensor_group)
        _fill_buffers(model, buffers, groups.device)
        _materialize(model, groups)
        self._model = model
        self._parameters = dict(model.named_parameters())
        self._sums: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(_accumulate, self._sums, name))  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def assign(self, name: str, whole: Tensor) -> None:
        _local(self._parameters[name]).copy_(self._local_part(name, whole))

    @torch.no_grad()
    def start_gradient(self) -> None:
        device = "cpu" if self._groups.layout.host_gradients else self._groups.device
        for name, parameter in self._parameters.items():
            self._sums[name] = torch.zeros_like(_local(parameter), dtype=torch.float32, device=device)

    def drop_gradient(self) -> None:
        self._sums.clear()

    def add_gradient(self, inputs: Tensor, targets: Tensor, scale: float) -> Tensor:
        """Add `scale` times the gradient of the summed loss, and return that loss."""
        try:
            logits = self._model(input_ids=inputs, use_cache=False).logits
            # FSDP averages over the shards, and we want their sum.
            loss, grad_logits = cross_entropy(logits.detach(), targets, scale * self._groups.layout.shards)
            logits.backward(grad_logits)
        finally:
            self._end_pass()
        return loss

    @torch.no_grad()
    def logits(self, inputs: Tensor, stopped: Callable[[], bool]) -> Tensor | None:
        """None if `stopped`, which is called before each layer and the head. All workers must agree."""

        def check(*_: object) -> None:
            if stopped():
                raise _ForwardStopped

        with ExitStack() as stack:
            for layer in (*_layers(self._model), self._model.get_output_embeddings()):  # type: ignore[no-untyped-call]
                if layer is not None:
                    stack.enter_context(layer.register_forward_pre_hook(check, prepend=True))
            stack.callback(self._end_pass)
            try:
                logits: Tensor | None = self._model(input_ids=inputs, use_cache=False).logits
            except _ForwardStopped:
                logits = None
        if isinstance(self._model, FSDPModule):
            # It keeps the embeddings gathered for a backward pass, and would not see the next weights.
            self._model.reset_iter_state()
        return logits

    def take_gradient(self, name: str) -> Tensor:
        """A tensor of the full shape which, summed over all workers, is the gradient."""
        part, shape = self._sums.pop(name).to(self._groups.device), self._shapes[name]
        if self._groups.tensor_rank and name not in self._splits.dims and name not in self._splits.partial:
            part.zero_()  # the first tensor rank has the same gradient
        if part.shape == shape:
            return part
        whole = part.new_zeros(shape)
        self._local_part(name, whole).copy_(part)
        return whole

    def _local_part(self, name: str, whole: Tensor) -> Tensor:
        groups = self._groups
        if name in self._splits.dims:
            whole = whole.chunk(groups.layout.tensor, self._splits.dims[name])[groups.tensor_rank]
        rows = -(-len(whole) // groups.layout.shards)  # FSDP's rule: the last shards are short, or empty
        return whole[groups.shard_rank * rows : (groups.shard_rank + 1) * rows]


def _fill_buffers(model: Any, stored: Mapping[str, Tensor], device: torch.device) -> None:
    precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()  # such as a router's bias
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, own = name.rpartition(".")
        dtype = torch.float32 if own in precise else buffer.dtype
        setattr(model.get_submodule(path), own, stored.get(name, buffer).to(device, dtype))


def _layers(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def _materialize(model: Any, groups: ProcessGroups) -> None:
    """Put a meta model on the device a layer at a time, so that a sharded one is never whole."""
    layers = _layers(model)
    if groups.layout.activation_checkpointing:
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    if groups.shard_group is None:
        allocate(model, groups.device)
        return
    mesh = DeviceMesh.from_group(groups.shard_group, groups.device.type)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*reversed(layers), model]:  # inner modules first
        allocate(module, groups.device)
        fully_shard(module, mesh=mesh, mp_policy=policy)
    # Passes of different lengths may use different parameters, and every shard must reduce the same ones.
    model.set_reduce_scatter_unused_params(True)


def _accumulate(sums: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    # Autograd would add micro batches up in the parameter's own type, and bfloat16 loses the later ones.
    if parameter.grad is not None:
        sums[name] += _local(parameter.grad).to(sums[name].device)
        parameter.grad = None


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
