"""The errors that reach a user."""


class TrainerError(Exception):
    """A model, dataset, device or setting cannot be used. The message is one line: cause, then fix."""
