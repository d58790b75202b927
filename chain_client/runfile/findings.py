"""What is wrong with a run file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chain_client.errors import UserError


@dataclass(frozen=True)
class Finding:
    key: str  # dotted, as in TOML; empty when the file as a whole is meant
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class RunFileError(UserError):
    def __init__(self, path: Path, errors: Sequence[Finding]) -> None:
        super().__init__(f"{path}: {'; '.join(map(str, errors))}")
        self.errors = tuple(errors)
