"""Printing. Results go to standard output and all else to standard error, always as plain text."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.progress import Progress, ProgressColumn, SpinnerColumn

from chain_client.errors import UserError
from chain_client.text import printable

LONGEST_LINE = 2000


def say(line: str) -> None:
    _print_result(printable(line, LONGEST_LINE))


def note(line: str) -> None:
    # Even if standard error is closed, the exit code must still be the right one.
    with suppress(OSError):
        _print(printable(line, LONGEST_LINE), sys.stderr)


def warn(warning: object) -> None:
    note(f"warning: {warning}")


def say_json(document: Mapping[str, Any]) -> None:
    """On one line. Keys and signatures become base58, and infinities, which JSON lacks, become text."""
    _print_result(json.dumps(_finite(document), default=str))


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


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def progress_bar(*columns: ProgressColumn | str) -> Progress:
    """On standard error, and disabled unless that is a terminal. Notes are printed above it."""
    console = Console(stderr=True, soft_wrap=True)
    shown = SpinnerColumn(), *(columns or Progress.get_default_columns())
    return Progress(*shown, console=console, transient=True, disable=not console.is_terminal)


def _print_result(line: str) -> None:
    try:
        _print(line, sys.stdout)
    except BrokenPipeError:
        raise  # the reader has closed the pipe, and Typer exits quietly
    except OSError as error:
        raise UserError(f"cannot write to standard output ({error.strerror}); check where it goes") from None


def _print(line: str, stream: TextIO) -> None:
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # Python flushes again as it exits, and a failure then would replace the exit code with 120.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        raise


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
