"""A model's size as transformers builds it, with no weights, in a child process. It takes a few seconds."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from trainer.errors import TrainerError
from trainer.models.folder import as_built

TIMEOUT_SECONDS = 120
_ROUTES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")


@dataclass(frozen=True)
class Census:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    routes: int  # experts that each token is sent to
    tied: bool
    parameters: int
    attention: int  # parameters, in all layers
    unused: int  # parameters that a token is not multiplied by: other experts, and further embeddings
    largest_tensor: int


def take_census(config: Mapping[str, Any]) -> Census:
    # A checkpoint's config has the same key as its source's, so a run waits for this once.
    return _ask_child(json.dumps(as_built(config), sort_keys=True))


def count(config: Mapping[str, Any]) -> Census:
    """In this process, which then imports torch."""
    from torch import nn

    from trainer.models.build import meta_model

    model: Any = meta_model(config)
    text, embedding = model.config.get_text_config(decoder=True), model.get_input_embeddings().weight
    text.allow_global_per_layer_attribute_access = True  # where layers differ, the usual one will do

    def size(*keys: str) -> int:
        values = (getattr(text, key, None) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    tensors, routes, heads = dict(model.named_parameters()), size(*_ROUTES), size("num_attention_heads") or 1
    experts = [one for name, one in tensors.items() if ".experts." in name and one.dim() == 3]
    tables = {one.weight for one in model.modules() if isinstance(one, nn.Embedding)} - {embedding}
    attention = [one for name, one in tensors.items() if "attn" in name or "attention." in name]
    return Census(
        vocab_size=len(embedding),
        hidden_size=size("hidden_size") or embedding.shape[1],
        layers=size("decoder_layers", "num_hidden_layers") or 1,
        heads=heads,
        kv_heads=size("num_key_value_heads") or heads,
        routes=routes if experts else 0,
        tied=getattr(model.get_output_embeddings(), "weight", None) is embedding,
        parameters=sum(one.numel() for one in tensors.values()),
        attention=sum(one.numel() for one in attention),
        unused=sum(one[routes or 1 :].numel() for one in experts) + sum(one.numel() for one in tables),
        largest_tensor=max(one.numel() for one in tensors.values()),
    )


@lru_cache(maxsize=16)
def _ask_child(config: str) -> Census:
    command = [sys.executable, "-P", "-c", f"import {__name__} as census; census._answer()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    try:
        child = subprocess.run(
            command,
            input=config.encode(),
            env=environment,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TrainerError(
            f"transformers did not build the model within {TIMEOUT_SECONDS} s: check its config.json"
        ) from None
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or child.returncode
        raise TrainerError(f"transformers failed to count the model ({cause!r:.200}): check its config.json")
    answer = json.loads(child.stdout.splitlines()[-1])
    if "refusal" in answer:
        raise TrainerError(answer["refusal"])
    return Census(**answer)


def _answer() -> None:
    try:
        answer = asdict(count(json.load(sys.stdin)))
    except TrainerError as error:
        answer = {"refusal": str(error)}
    print(json.dumps(answer))
