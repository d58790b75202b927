"""A chart of values by step, drawn in text."""

from collections.abc import Mapping
from statistics import fmean

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_PLAIN_EIGHTHS = "   ...###"


def chart(values: Mapping[int, float], *, width: int = 64, height: int = 8, plain: bool = False) -> list[str]:
    """The chart's rows. Each column is the mean of its steps, and `plain` uses only ASCII."""
    if not values:
        return []
    steps, blocks = sorted(values), _PLAIN_EIGHTHS if plain else _EIGHTHS
    count = min(width, len(steps))
    parts = [steps[len(steps) * i // count : len(steps) * (i + 1) // count] for i in range(count)]
    columns = [fmean(values[step] for step in part) for part in parts]
    low, high = min(columns), max(columns)
    levels = [1 + round((8 * height - 1) * (column - low) / (high - low or 1)) for column in columns]
    labels = {height - 1: f"{high:.2f}", 0: f"{low:.2f}"}
    rows = [
        f"{labels.get(row, ''):>6} |" + "".join(blocks[min(max(level - 8 * row, 0), 8)] for level in levels)
        for row in reversed(range(height))
    ]
    first, last = f"step {steps[0]}", f" {steps[-1]}"
    return [*(row.rstrip() for row in rows), " " * 8 + first + last.rjust(count - len(first))]
