"""The published dimensions of a few well-known models."""

from trainer.parallelism import ModelShape


def llama_config(hidden, mlp, layers, heads, kv_heads, vocab):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


CONFIG_8B = llama_config(4096, 14336, 32, 32, 8, 128256)
TINY = ModelShape.from_config(llama_config(64, 128, 2, 4, 2, 256))
LLAMA_1B = ModelShape.from_config(llama_config(2048, 5632, 22, 32, 4, 32000))
LLAMA_8B = ModelShape.from_config(CONFIG_8B)
LLAMA_70B = ModelShape.from_config(llama_config(8192, 28672, 80, 64, 8, 128256))
