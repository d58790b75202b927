"""Printing. Results go to standard output and all else to standard error, always as plain text."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from chain_client.text import printable

_LONGEST_LINE = 2000


def say(line: str) -> None:
    # A run's name may hold characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line, _LONGEST_LINE).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(line: str) -> None:
    print(printable(line, _LONGEST_LINE), file=sys.stderr, flush=True)


def warn(warning: object) -> None:
    note(f"warning: {warning}")


def say_json(document: Mapping[str, Any]) -> None:
    """On one line. Keys and signatures become base58, and infinities, which JSON lacks, become text."""
    print(json.dumps(_finite(document), default=str), flush=True)


def report(as_json: bool, document: Mapping[str, Any], lines: Iterable[str]) -> None:
    if as_json:
        say_json(document)
    else:
        for line in lines:
            say(line)


def aligned(rows: Mapping[str, object]) -> list[str]:
    """Labels and values in two columns. A row whose value is None is left out."""
    width = max(map(len, rows))
    return [f"{label:<{width}}  {value}" for label, value in rows.items() if value is not None]


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
