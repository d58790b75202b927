"""A witness's metadata in the form that the program takes."""

import math
from typing import Any

from chain_client.protocol.state import WitnessMetadata

_LARGEST_F32 = (2 - 2**-23) * 2.0**127
_MOST_EVALS = 8
_EVAL_NAME_BYTES = 32
_MOST_PROMPT_TOKENS = 16


def encode_metadata(metadata: WitnessMetadata) -> dict[str, Any]:
    """Whatever does not fit is cut or clamped: a report for observers must never cost the witness."""
    return {
        "step": metadata.step,
        "tokens_per_sec": _f32(metadata.tokens_per_sec),
        "bandwidth_per_sec": _f32(metadata.bandwidth_per_sec),
        "loss": _f32(metadata.loss, unknown=math.inf),
        "evals": [
            {"name": name.encode()[:_EVAL_NAME_BYTES].decode(errors="ignore"), "value": _f32(value)}
            for name, value in metadata.evals[:_MOST_EVALS]
        ],
        "prompt_results": metadata.prompt_results[:_MOST_PROMPT_TOKENS],
        "prompt_index": metadata.prompt_index,
        "efficency": _f32(metadata.efficiency),
    }


def decode_metadata(fields: dict[str, Any]) -> WitnessMetadata:
    return WitnessMetadata(
        step=fields["step"],
        tokens_per_sec=fields["tokens_per_sec"],
        bandwidth_per_sec=fields["bandwidth_per_sec"],
        loss=fields["loss"],
        efficiency=fields["efficency"],
        evals=tuple((result["name"], result["value"]) for result in fields["evals"]),
        prompt_results=tuple(fields["prompt_results"]),
        prompt_index=fields["prompt_index"],
    )


def _f32(value: float, unknown: float = 0.0) -> float:
    """The program refuses NaN, but takes infinity."""
    if math.isnan(value):
        return unknown
    return value if math.isinf(value) else max(-_LARGEST_F32, min(value, _LARGEST_F32))
