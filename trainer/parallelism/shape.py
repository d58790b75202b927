"""A model's size, from its config.json alone."""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError
from trainer.files import read_object
from trainer.parallelism.families import FAMILIES, SYNONYMS, Family
from trainer.parallelism.param_count import Census, take_census

MAX_DIMENSION = 1 << 24
MAX_LAYERS = 4096


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_size: int  # of one head
    value_size: int
    parameters: int
    normalised: int  # units of a token that pass through norms inside it
    eager: bool  # computed by plain products, which keep every score


@dataclass(frozen=True)
class FeedForward:
    """The MLP, or the mixture of experts, of `layers` layers. Sizes are those of one layer."""

    layers: int
    width: int  # inner units that one token passes through
    parameters: int
    active_parameters: int  # those that one token uses
    largest_tensor: int
    routes: int = 0  # experts that each token is sent to


@dataclass(frozen=True)
class ModelShape:
    """What decides a decoder's memory and speed."""

    family: str
    vocab_size: int
    hidden_size: int
    attention: Attention
    feed_forwards: tuple[FeedForward, ...]
    norms: int  # of the hidden state, in each layer
    mlp_states: int  # tensors of an MLP's width that the backward pass needs
    tied: bool
    parameters: int
    max_tensor: int  # the tensor parallelism must divide this
    exact: bool  # False if only its parameters are counted, and its layers are taken to be like Llama's

    @classmethod
    def from_config(cls, config: str | os.PathLike[str] | Mapping[str, Any]) -> "ModelShape":
        """From a config.json, the folder that holds one, or its contents. Slow for a family not listed."""
        source = "the model's config"
        if not isinstance(config, Mapping):
            path = Path(config)
            path = path / "config.json" if path.is_dir() else path
            config, source = read_object(path), str(path)
        name = config.get("model_type")
        name = name.strip().lower() if isinstance(name, str) else None
        if not name or not name.isprintable() or len(name) > 64:
            raise TrainerError(f'{source} needs a model_type, such as "llama": is it a model\'s config.json?')
        if name in FAMILIES:
            return _measure(name, _Config(config, source, FAMILIES[name]))
        return _like_llama(name, take_census(config))

    @property
    def layers(self) -> int:
        return sum(block.layers for block in self.feed_forwards)

    @property
    def embedding(self) -> int:
        """Parameters of the embedding, and of the output projection."""
        return self.vocab_size * self.hidden_size

    @property
    def outer_parameters(self) -> int:
        """The embedding and the output projection together."""
        return self.embedding * (1 if self.tied else 2)

    @property
    def largest_layer(self) -> int:
        return self.attention.parameters + max(block.parameters for block in self.feed_forwards)

    @property
    def largest_tensor(self) -> int:
        return max(self.embedding, *(block.largest_tensor for block in self.feed_forwards))


@dataclass(frozen=True)
class _Config:
    """Checked access to an untrusted config."""

    values: Mapping[str, Any]
    source: str
    family: Family

    def get(self, key: str) -> Any:
        for name in (key, *SYNONYMS.get(key, ())):
            if name in self.values:
                return self.values[name]
        return self.family.defaults.get(key)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_DIMENSION) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if value is None:
            raise TrainerError(f"{self.source} has no {key}, so the model's size is unknown: add it")
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise TrainerError(
                f"{key} in {self.source} must be a whole number from {least} to {most:,}, "
                f"not {reprlib.repr(value)}"
            )
        return int(value)

    def count(self, key: str) -> int:
        return self.size(key, 0, least=0)

    def flag(self, switch: bool | str) -> bool:
        value = self.get(switch) if isinstance(switch, str) else switch
        if value is not None and value not in (True, False):
            raise TrainerError(f"{switch} in {self.source} must be true or false")
        return bool(value)


def _like_llama(name: str, census: Census) -> ModelShape:
    """Equal layers, with MLPs as wide as the parameters that a token uses would make them."""
    hidden, layers, llama = census.hidden_size, census.layers, Family()
    outer = census.vocab_size * hidden * (1 if census.tied else 2)
    rest = max(0, census.parameters - outer - census.attention)
    active, size = max(0, rest - census.unused) // layers, max(1, hidden // census.heads)
    mlp = FeedForward(
        layers, active // (3 * hidden), rest // layers, active, census.largest_tensor, census.routes
    )
    return ModelShape(
        family=name,
        vocab_size=census.vocab_size,
        hidden_size=hidden,
        attention=Attention(census.heads, census.kv_heads, size, size, census.attention // layers, 0, False),
        feed_forwards=(mlp,),
        norms=llama.norms,
        mlp_states=llama.mlp_states,
        tied=census.tied,
        parameters=census.parameters,
        max_tensor=1 if census.routes else census.kv_heads,  # it may split, if the user asks for it
        exact=False,
    )


def _measure(name: str, config: _Config) -> ModelShape:
    family = config.family
    hidden, vocab = config.size("hidden_size"), config.size("vocab_size")
    layers = config.size("num_hidden_layers", most=MAX_LAYERS)
    attention = _latent_attention(config, hidden) if family.latent_attention else _attention(config, hidden)
    feed_forwards = _feed_forwards(config, hidden, layers)
    tied = config.flag("tie_word_embeddings")
    positions = config.size("max_position_embeddings") if family.learnt_positions else 0
    norms = (layers * family.norms + 1) * (1 + family.norm_bias)
    parameters = (
        (vocab * (1 if tied else 2) + positions + norms) * hidden
        + layers * attention.parameters
        + sum(block.layers * block.parameters for block in feed_forwards)
    )
    return ModelShape(
        family=name,
        vocab_size=vocab,
        hidden_size=hidden,
        attention=attention,
        feed_forwards=feed_forwards,
        norms=family.norms,
        mlp_states=family.mlp_states,
        tied=tied,
        parameters=parameters,
        max_tensor=math.gcd(attention.kv_heads, feed_forwards[0].width) if family.splits else 1,
        exact=True,
    )


def _attention(config: _Config, hidden: int) -> Attention:
    family = config.family
    heads = config.size("num_attention_heads", most=hidden)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise TrainerError(f"num_key_value_heads in {config.source} must divide num_attention_heads")
    size = config.size("head_dim", hidden // heads)
    qkv = (heads + 2 * kv_heads) * size
    parameters = (
        (hidden + config.flag(family.qkv_bias)) * qkv
        + (heads * size + config.flag(family.output_bias)) * hidden
        + {None: 0, "head": 2 * size, "full": (heads + kv_heads) * size}[family.qk_norm]
        + heads * family.attention_sinks
    )
    normalised = (heads + kv_heads) * size if family.qk_norm else 0
    return Attention(heads, kv_heads, size, size, parameters, normalised, family.eager_attention)


def _latent_attention(config: _Config, hidden: int) -> Attention:
    """DeepSeek's: keys and values, and optionally queries, pass through a normalised bottleneck."""
    heads = config.size("num_attention_heads")
    plain, rotary = config.size("qk_nope_head_dim", least=0), config.size("qk_rope_head_dim")
    value, kv_rank = config.size("v_head_dim"), config.size("kv_lora_rank")
    query_rank, bias = config.count("q_lora_rank"), config.flag("attention_bias")
    queries = heads * (plain + rotary)
    parameters = (
        (query_rank * (hidden + bias + 1 + queries) if query_rank else hidden * queries)
        + (hidden + bias) * (kv_rank + rotary)
        + kv_rank * (1 + heads * (plain + value))
        + (heads * value + bias) * hidden
    )
    return Attention(heads, heads, plain + rotary, value, parameters, query_rank + kv_rank, eager=False)


def _feed_forwards(config: _Config, hidden: int, layers: int) -> tuple[FeedForward, ...]:
    family = config.family
    width = config.size("intermediate_size", None if family.gated else 4 * hidden)
    # DeepSeek's own configs leave the experts out to mean that there are none.
    routed = family.has_experts and not (family.latent_attention and config.get("num_experts") is None)
    sparse = _sparse_layers(config, layers) if routed else 0
    dense = _mlp(config, hidden, width, config.flag(family.mlp_bias))
    blocks = [FeedForward(layers - sparse, width, dense, dense, hidden * width)]
    if sparse:
        blocks.append(replace(_mixture(config, hidden, width), layers=sparse))
    return tuple(block for block in blocks if block.layers)


def _mlp(config: _Config, hidden: int, width: int, bias: bool) -> int:
    inputs = 2 if config.family.gated else 1
    return inputs * (hidden + bias) * width + (width + bias) * hidden


def _sparse_layers(config: _Config, layers: int) -> int:
    first, step = config.count("first_k_dense_replace"), config.size("decoder_sparse_step", 1)
    listed = config.get("mlp_only_layers") or []
    if not isinstance(listed, list) or not all(isinstance(layer, int) for layer in listed):
        raise TrainerError(f"mlp_only_layers in {config.source} must be a list of layer numbers")
    dense = set(listed)
    return sum((layer + 1) % step == 0 and layer not in dense for layer in range(first, layers))


def _mixture(config: _Config, hidden: int, dense_width: int) -> FeedForward:
    experts = config.size("num_experts")
    routes = config.size("num_experts_per_tok", most=experts)
    width = config.size("moe_intermediate_size", dense_width)
    routed_bias = config.family.mlp_bias is True
    expert = _mlp(config, hidden, width, routed_bias)
    always = (hidden + routed_bias) * experts  # the router
    gated_shared_width = config.count("shared_expert_intermediate_size")
    shared_width = gated_shared_width or width * config.count("n_shared_experts")
    if shared_width:
        always += _mlp(config, hidden, shared_width, config.flag(config.family.mlp_bias))
        always += hidden if gated_shared_width else 0
    return FeedForward(
        layers=1,
        width=routes * width + shared_width,
        parameters=always + experts * expert,
        active_parameters=always + routes * expert,
        largest_tensor=experts * 2 * width * hidden,  # transformers stacks all gate and up projections
        routes=routes,
    )
