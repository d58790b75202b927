"""Making a stranger's text safe to show."""


def printable(text: str, limit: int = 400) -> str:
    """One line with every control, escape and direction character spelt out, cut to `limit`."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown + "..." if len(text) > limit else shown
