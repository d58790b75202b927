"""A small Llama with random weights, written without importing torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trainer.models.folder import CONFIG, WEIGHTS


def write_llama(
    folder: Path,
    *,
    seed: int = 0,
    vocab: int = 256,
    hidden: int = 32,
    mlp: int = 64,
    layers: int = 2,
    heads: int = 4,
    kv_heads: int = 2,
    context: int = 2048,
    tied: bool = False,
) -> Path:
    """Returns the folder, which transformers loads."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
    }
    (folder / CONFIG).write_text(json.dumps(config))

    kv = hidden // heads * kv_heads
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    if not tied:
        shapes["lm_head"] = (vocab, hidden)
    random = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": (random.normal(0, 0.02, shape) if len(shape) > 1 else np.ones(shape)).astype("f4")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    return folder
