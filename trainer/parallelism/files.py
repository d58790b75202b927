"""Reading small JSON files that strangers wrote."""

import json
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError

MAX_BYTES = 4 << 20


def read_object(path: Path) -> dict[str, Any]:
    """The file's top-level object. UTF-8, -16 and -32 all read, with or without a byte-order mark."""
    try:
        if path.exists() and not path.is_file():
            raise TrainerError(f"{path} is not a file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TrainerError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise TrainerError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise TrainerError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise TrainerError(f"{path} must hold a JSON object")
    return document
