"""The errors that reach a user."""


class UserError(Exception):
    """Something the user can fix. The message is one line: the cause, then the fix."""

    exit_code = 1


class VersionMismatch(UserError):
    """The run was made for another client."""

    exit_code = 10


def missing_extra(name: str, what: str) -> UserError:
    return UserError(f"{what} needs the `{name}` extra: pip install '.[{name}]' in the project's folder")
