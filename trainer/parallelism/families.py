"""How the model families of `transformers` differ from Llama, as far as it changes their size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Family:
    # What transformers assumes when config.json leaves a key out.
    defaults: Mapping[str, int | bool] = field(default_factory=dict)
    # A bias is always there, never there, or switched by the config key named.
    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    norm_bias: bool = False
    norms: int = 2  # in each layer
    qk_norm: Literal["head", "full"] | None = None
    gated: bool = True
    mlp_states: int = 4  # tensors of the MLP's width kept for backward: gate, activation, up and product
    learned_positions: bool = False
    attention_sinks: bool = False
    latent_attention: bool = False
    has_experts: bool = False
    eager_attention: bool = False  # transformers cannot use scaled-dot-product attention for it
    tensor_parallel: bool = False  # whether the engine can split all of a layer's projections


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256, "num_key_value_heads": 4}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK = {**_LATENT, "v_head_dim": 128}

FAMILIES = {
    "deepseek_v2": Family(
        {**_DEEPSEEK, "n_shared_experts": 2}, mlp_bias="mlp_bias", latent_attention=True, has_experts=True
    ),
    "deepseek_v3": Family(
        {**_DEEPSEEK, "n_shared_experts": 1, "first_k_dense_replace": 3},
        latent_attention=True,
        has_experts=True,
    ),
    "gemma": Family({**_GEMMA, "num_key_value_heads": 16}, tensor_parallel=True),
    "gemma2": Family(_GEMMA, norms=4, eager_attention=True, tensor_parallel=True),
    "gemma3_text": Family(
        {**_GEMMA, "vocab_size": 262_208, "num_attention_heads": 8},
        norms=4,
        qk_norm="head",
        tensor_parallel=True,
    ),
    "gpt2": Family(
        _TIED, True, True, mlp_bias=True, norm_bias=True, gated=False, mlp_states=5, learned_positions=True
    ),
    "gpt_neox": Family(
        {"attention_bias": True},
        mlp_bias=True,
        norm_bias=True,
        gated=False,
        mlp_states=2,
        tensor_parallel=True,
    ),
    "gpt_oss": Family(
        {"attention_bias": True, "head_dim": 64, "num_key_value_heads": 8},
        mlp_bias=True,
        mlp_states=7,
        attention_sinks=True,
        has_experts=True,
        eager_attention=True,
    ),
    "granite": Family(mlp_bias="mlp_bias", tensor_parallel=True),
    "llama": Family(mlp_bias="mlp_bias", tensor_parallel=True),
    "mistral": Family({"num_key_value_heads": 8}, False, False, tensor_parallel=True),
    "mixtral": Family({"num_key_value_heads": 8}, False, False, has_experts=True),
    "mpt": Family(_TIED, False, False, gated=False, mlp_states=2, eager_attention=True),
    "olmo2": Family(qk_norm="full"),
    "olmoe": Family(qk_norm="full", has_experts=True),
    "phi3": Family({}, False, False),
    "qwen2": Family({"num_key_value_heads": 32}, True, False, tensor_parallel=True),
    "qwen2_moe": Family({"num_key_value_heads": 16, "qkv_bias": True}, "qkv_bias", False, has_experts=True),
    "qwen3": Family({"num_key_value_heads": 32, "head_dim": 128}, qk_norm="head", tensor_parallel=True),
    "qwen3_moe": Family({"num_key_value_heads": 4}, qk_norm="head", has_experts=True),
    "seed_oss": Family(
        {"attention_bias": True, "num_key_value_heads": 8, "head_dim": 128},
        output_bias="attention_out_bias",
        mlp_bias="mlp_bias",
        tensor_parallel=True,
    ),
    "smollm3": Family({**_TIED, "num_key_value_heads": 4}, mlp_bias="mlp_bias", tensor_parallel=True),
}

# Other families' names for Llama's keys.
SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "num_experts": ("n_routed_experts", "num_local_experts"),
    "num_experts_per_tok": ("num_experts_per_token",),
}
