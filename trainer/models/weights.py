"""Where a model's weights lie in a folder."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.errors import TrainerError
from trainer.models.folder import StoredTensor, list_tensors

_FLOATS = ("F64", "F32", "F16", "BF16")
# transformers holds all of a layer's experts in one tensor, and published checkpoints hold them one by one.
_EXPERT_PARTS = {
    "mlp.experts.gate_up_proj": (
        ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
        ("block_sparse_moe.experts.{}.w1.weight", "block_sparse_moe.experts.{}.w3.weight"),
    ),
    "mlp.experts.down_proj": (
        ("mlp.experts.{}.down_proj.weight",),
        ("block_sparse_moe.experts.{}.w2.weight",),
    ),
}


@dataclass(frozen=True)
class Source:
    """Equal stored tensors that, laid end to end, make one of the model's."""

    shape: tuple[int, ...]
    parts: tuple[StoredTensor, ...]

    def read(self) -> Tensor:
        """A float32 copy that does not depend on the files."""
        whole = torch.empty(self.shape, dtype=torch.float32)
        for row, part in zip(whole.view(len(self.parts), -1), self.parts, strict=True):
            try:
                with safe_open(part.file, framework="pt") as file:
                    row.copy_(file.get_tensor(part.key).reshape(-1))
            except (OSError, SafetensorError):
                raise TrainerError(f"{str(part.file)!r} changed while it was loading: try again") from None
        return whole


@dataclass(frozen=True)
class Weights:
    """A tied parameter appears once, under its first name."""

    parameters: dict[str, Source]
    buffers: dict[str, Source]  # stored but not trained, such as a router's bias


def find_weights(folder: Path, model: PreTrainedModel) -> Weights:
    """Match the folder's tensors with those of a model, which may be on the meta device."""
    stored = list_tensors(folder)
    tensors = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)

    weights = Weights({}, {})
    for names in aliases.values():
        name, tensor = names[0], tensors[names[0]]
        keys = [key for alias in names for key in _spellings(alias, model.base_model_prefix) if key in stored]
        parts, shape = ([stored[keys[0]]], tuple(tensor.shape)) if keys else _experts(name, tensor, stored)
        if not parts:
            raise TrainerError(
                f"{str(folder)!r} has no weights for {name}: use the config.json that belongs to them"
            )
        for part in parts:
            if part.shape != shape:
                raise TrainerError(
                    f"{part.key} in {str(folder)!r} has shape {list(part.shape)}, but config.json means "
                    f"{list(shape)}: use the config.json that belongs to these weights"
                )
            if tensor.is_floating_point() and part.dtype not in _FLOATS:
                raise TrainerError(
                    f"{part.key} in {str(folder)!r} is {part.dtype}: train an unquantized release"
                )
        kind = weights.parameters if isinstance(tensor, nn.Parameter) else weights.buffers
        kind[name] = Source(tuple(tensor.shape), tuple(parts))
    return weights


def _spellings(name: str, base_prefix: str) -> tuple[str, ...]:
    """transformers' own, then those of GPT-2's, Mixtral's and GPT-NeoX's checkpoints."""
    return (
        name,
        name.removeprefix(f"{base_prefix}."),
        name.replace(".mlp.", ".block_sparse_moe."),
        name.replace("lm_head.", "embed_out."),
    )


def _experts(
    name: str, tensor: Tensor, stored: Mapping[str, StoredTensor]
) -> tuple[list[StoredTensor], tuple[int, ...]]:
    """The parts of a stack of experts, if this is one and all are there, and the shape due to each."""
    for suffix, conventions in _EXPERT_PARTS.items():
        if name.endswith(suffix) and tensor.dim() == 3 and len(tensor) <= len(stored):
            experts, rows, columns = tensor.shape
            for patterns in conventions:
                keys = [name.removesuffix(suffix) + one.format(i) for i in range(experts) for one in patterns]
                if all(key in stored for key in keys):
                    return [stored[key] for key in keys], (rows // len(patterns), columns)
    return [], ()
