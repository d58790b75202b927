"""Tiny random models and token files, written without importing torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trainer.data import Batch, token_bytes


def write_llama(folder, *, seed=0, vocab=256, hidden=32, mlp=64, layers=2, heads=4, kv_heads=2, tied=False):
    """A Llama that transformers loads. Returns the folder."""
    folder = Path(folder)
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
        "max_position_embeddings": 2048,
        "tie_word_embeddings": tied,
    }
    (folder / "config.json").write_text(json.dumps(config))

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
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_tokens(folder, tokens, *, vocab=256, name="000.ds"):
    """One token file from integers or bytes. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    np.array(list(tokens), dtype=f"<u{token_bytes(vocab)}").tofile(folder / name)
    return folder


def text_tokens():
    """About 450 kB of English from the standard library, to use as byte tokens."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def random_batch(samples, seq_len, *, vocab=256, seed=0):
    return Batch(np.random.default_rng(seed).integers(0, vocab, (samples, seq_len), dtype=np.int32))
