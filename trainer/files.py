"""Reading users' files, with a limit on their size."""

import io
import json
from pathlib import Path
from typing import Any, TextIO

from trainer.errors import TrainerError


def as_text(data: Any) -> TextIO:
    """Strictly decodes a binary stream of UTF-8, UTF-16 or UTF-32, with universal newlines."""
    buffered = io.BufferedReader(data)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))


def read_bytes(file: Path, limit: int) -> bytes:
    try:
        require_file(file)
        with file.open("rb") as stream:
            data = stream.read(min(file.stat().st_size, limit) + 1)
    except OSError as error:
        raise TrainerError(f"cannot read {str(file)!r} ({error.strerror}): check its permissions") from None
    if len(data) > limit:
        raise TrainerError(
            f"{str(file)!r} is over the limit of {limit >> 20} MiB: check that it is the right file"
        )
    return data


def read_object(file: Path, limit: int = 4 << 20) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(file, limit))
    except (ValueError, RecursionError) as error:
        raise TrainerError(
            f"{str(file)!r} is not valid JSON ({error}): fix it, or get another copy"
        ) from None
    if not isinstance(document, dict):
        raise TrainerError(f"{str(file)!r} is not a JSON object: fix it, or get another copy")
    return document


def require_file(file: Path) -> None:
    """Refuses anything but a regular file, since opening a pipe would block."""
    if not file.is_file():
        problem = "is not a file" if file.exists() else "is missing"
        raise TrainerError(f"{str(file)!r} {problem}: check the path, and that its folder is complete")
