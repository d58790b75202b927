"""Reading a file as people save it."""

import io
import json
from typing import Any, TextIO


def as_text(data: Any) -> TextIO:
    """A binary stream in any encoding that `json.loads` takes, with one kind of line ending."""
    buffered = io.BufferedReader(data)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))
