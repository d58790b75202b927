"""The errors that reach a user."""


class TrainerError(Exception):
    """A model, data set, device or setting cannot be used. The message is one line: cause, then remedy."""
