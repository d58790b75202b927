"""The errors that reach a user."""


class LocalnetError(Exception):
    """The local network cannot start or has stopped. The message is one line: cause, then fix."""
