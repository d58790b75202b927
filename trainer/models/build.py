"""A transformers model from a config, and where its weights lie in a folder."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from trainer.errors import TrainerError
from trainer.models.folder import StoredTensor, list_tensors

_MAX_LAYERS = 1024
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Weights:
    """The stored tensor behind each of the model's. A tied parameter appears once, under its first name."""

    parameters: dict[str, StoredTensor]
    buffers: dict[str, StoredTensor]  # stored but not trained, such as a router's bias


def skeleton(config: Mapping[str, Any], dtype: torch.dtype) -> nn.Module:
    """The model with its parameters on the meta device, and its computed buffers (rotary tables) real."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta", dtype))

    with register_module_parameter_registration_hook(to_meta):
        return _construct(config, dtype)


def find_weights(folder: Path, config: Mapping[str, Any]) -> Weights:
    """Match the folder's tensors with the model's, before any memory is spent on either."""
    stored = list_tensors(folder)
    with torch.device("meta"):
        model = _construct(config, torch.float32)
    prefix = f"{model.base_model_prefix}."
    tensors = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)

    weights = Weights({}, {})
    for names in aliases.values():
        name, tensor = names[0], tensors[names[0]]
        keys = [key for alias in names for key in (alias, alias.removeprefix(prefix)) if key in stored]
        if not keys:
            raise TrainerError(
                f"{str(folder)!r} has no weights for {name}: they do not match its config.json"
            )
        found = stored[keys[0]]
        if found.shape != tensor.shape:
            raise TrainerError(
                f"{name} in {str(folder)!r} has shape {list(found.shape)}, but config.json means "
                f"{list(tensor.shape)}: use the config that belongs to these weights"
            )
        if tensor.is_floating_point() and found.dtype not in _FLOATS:
            raise TrainerError(f"{name} in {str(folder)!r} is {found.dtype}: train an unquantized release")
        (weights.parameters if isinstance(tensor, nn.Parameter) else weights.buffers)[name] = found
    return weights


def read_tensor(stored: StoredTensor) -> Tensor:
    """A float32 copy that does not depend on the file."""
    with safe_open(stored.file, framework="pt") as file:
        tensor: Tensor = file.get_tensor(stored.key)
        return tensor.to(torch.float32, copy=True)


def allocate(module: nn.Module, device: torch.device) -> None:
    """Give memory to the module's meta parameters, keeping ties."""
    fresh: dict[nn.Parameter, nn.Parameter] = {}
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter.is_meta:
                if parameter not in fresh:
                    empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                    fresh[parameter] = nn.Parameter(empty)
                setattr(part, name, fresh[parameter])


def _construct(config: Mapping[str, Any], dtype: torch.dtype) -> nn.Module:
    kind = config["model_type"]
    if kind not in CONFIG_MAPPING:
        raise TrainerError(
            f"transformers has no model type {kind!r:.80}, and a model's own code is never run: "
            "upgrade transformers"
        )
    _refuse_endless(config)
    try:
        parsed = CONFIG_MAPPING[kind].from_dict(deepcopy(dict(config)))
        model: nn.Module = AutoModelForCausalLM.from_config(parsed, dtype=dtype, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # noqa: BLE001 - a stranger's config can make the library raise anything
        reason = " ".join(str(error).split())
        raise TrainerError(
            f"config.json describes no causal language model ({reason!r:.200}): correct it"
        ) from None
    return model.eval()  # no dropout, as upstream: the gradient depends on the batch alone


def _refuse_endless(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_endless(value)
        elif key.endswith(("_layers", "_layer")) and isinstance(value, int) and value > _MAX_LAYERS:
            raise TrainerError(f"config.json asks for {value} layers: at most {_MAX_LAYERS} are supported")
