"""Reading a file as people save it, and making a stranger's text safe to show."""

import io
import json

UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def as_text(content: bytes) -> str:
    """In any encoding that `json.loads` takes, with one kind of line ending. Other bytes are `UNREADABLE`."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()


def printable(text: str, limit: int = 400) -> str:
    """One line with every control, escape and direction character spelt out, cut to `limit`."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown + "..." if len(text) > limit else shown
