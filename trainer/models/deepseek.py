"""DeepSeek configs that mean one thing to Psyche and to DeepSeek's own code, and another to transformers."""

from typing import Any

from trainer.errors import TrainerError

# transformers never reads most of these keys, and would route differently without a warning.
_ROUTING: dict[str, dict[str, tuple[object, ...]]] = {
    "deepseek_v2": {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "moe_layer_freq": (1,),
    },
    "deepseek_v3": {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
}
_EXPERT_SIZES = ("n_routed_experts", "n_shared_experts", "moe_intermediate_size")


def reconcile(config: dict[str, Any]) -> dict[str, Any]:
    """A config from which transformers builds the model that was meant. Other families are unchanged."""
    family, layers = config["model_type"], config.get("num_hidden_layers")
    if family not in _ROUTING or not isinstance(layers, int):
        return config
    if config.get("n_routed_experts") is None:  # no experts; transformers would assume some
        dense = {key: value for key, value in config.items() if key not in _EXPERT_SIZES}
        return dense | {"first_k_dense_replace": layers}
    if isinstance(first := config.get("first_k_dense_replace"), int) and first >= layers:
        return config
    for key, possible in _ROUTING[family].items():
        if config.get(key) not in (None, *possible):
            raise TrainerError(
                f"config.json has {key} = {config[key]!r:.40}, but transformers builds {family} only with "
                f"{' or '.join(map(repr, possible))}: check its model_type, or train another model"
            )
    return config
