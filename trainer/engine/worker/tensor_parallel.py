"""Megatron's tensor parallelism (arxiv.org/abs/1909.08053), following the model's `base_model_tp_plan`.

A block's first projections are split by output and its last by input, so it costs one all-reduce each way.
Parameters stay plain tensors, which FSDP2 can then shard like any others.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import TrainerError

_PER_HEAD = "replicated_with_grad_allreduce"  # a norm that each rank applies to its own heads


@dataclass
class Splits:
    dims: dict[str, int] = field(default_factory=dict)  # parameter -> the dimension that is split
    partial: set[str] = field(default_factory=set)  # whole on every rank, with a part of the gradient on each


def plan_splits(model: Any, ranks: int) -> Splits:
    splits = Splits()
    if ranks == 1:
        return splits
    config = model.config
    plan = {
        f"{model.base_model_prefix}.{key}": style
        for key, style in (type(config).base_model_tp_plan or {}).items()
    }
    unsupported = TrainerError(
        f"{config.model_type} models cannot use tensor parallelism here: use FSDP shards instead"
    )
    for name, module in model.named_modules():
        style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), None)
        if style is None or isinstance(module, nn.Embedding):
            continue
        if style == _PER_HEAD:
            splits.partial |= {f"{name}.{own}" for own, _ in module.named_parameters()}
        elif style in ("colwise", "rowwise") and type(module) is nn.Linear:
            splits.dims[f"{name}.weight"] = 0 if style == "colwise" else 1
            if style == "colwise" and module.bias is not None:
                splits.dims[f"{name}.bias"] = 0
        else:
            raise unsupported
    if not splits.dims or _unplanned(model, splits):
        raise unsupported
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks or any(
        model.get_parameter(name).shape[dim] % ranks for name, dim in splits.dims.items()
    ):
        raise TrainerError(
            f"{ranks} tensor ranks do not divide the model's {heads} key-value heads and its MLP's width: "
            "lower the tensor parallelism"
        )
    return splits


def _unplanned(model: nn.Module, splits: Splits) -> bool:
    """Whether a split block has a parameter that the plan forgot, whose gradient would be silently wrong."""
    linears = {name.rpartition(".")[0] for name in splits.dims}
    blocks = tuple({name.rpartition(".")[0] + "." for name in linears})
    return any(
        name.startswith(blocks) and name not in splits.partial and name.rpartition(".")[0] not in linears
        for name, _ in model.named_parameters()
    )


def split_model(model: nn.Module, splits: Splits, group: dist.ProcessGroup) -> Callable[[], None]:
    """Shrink a meta model's parameters to one rank's part, and add the all-reduces.

    Returns a function to call after each forward and backward pass, finished or not.
    """
    block = _ParallelBlock(group)
    for name, dim in splits.dims.items():
        path, _, kind = name.rpartition(".")
        linear = model.get_submodule(path)
        setattr(linear, kind, nn.Parameter(model.get_parameter(name).detach().chunk(group.size(), dim)[0]))
        if kind == "weight":
            linear.forward = partial(block.row_parallel if dim else block.column_parallel, linear)
    return block.release_input


class _ParallelBlock:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._input: tuple[Tensor, Tensor] | None = None

    def column_parallel(self, linear: Any, hidden: Tensor) -> Tensor:
        # Query, key and value read the same tensor, and so share one all-reduce of its gradient.
        if self._input is None or self._input[0] is not hidden:
            shared = hidden.view_as(hidden)  # so that the hook sees only this block's part of the gradient
            if shared.requires_grad:
                shared.register_hook(partial(_summed, group=self._group))  # type: ignore[no-untyped-call]
            self._input = hidden, shared
        return nn.functional.linear(self._input[1], linear.weight, linear.bias)

    def release_input(self) -> None:
        # After a failed pass this would tie the model to its graph, in a cycle that the collector cannot see.
        self._input = None

    def row_parallel(self, linear: Any, hidden: Tensor) -> Tensor:
        self.release_input()
        total = nn.functional.linear(hidden, linear.weight)
        dist.all_reduce(total.detach(), group=self._group)  # outside autograd: the gradient passes unchanged
        return total if linear.bias is None else total + linear.bias


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
