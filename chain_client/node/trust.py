"""On-chain strings are a stranger's. This decides when one may name a folder on this machine."""

import re
from dataclasses import dataclass
from pathlib import Path

from chain_client.errors import UserError
from chain_client.protocol.model import HubRepo

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Trust:
    local_chain: bool  # the network is on this machine, so the run is its own
    allowed: tuple[Path, ...] = ()

    def folder(self, text: str, what: str) -> Path:
        if path := self._permitted(text):
            return path
        raise UserError(
            f"the run's {what} is the local path {text!r}, and a public run may not read this machine's "
            "files; if you meant it to, pass --allow-path with that folder"
        )

    def model_folder(self, repo: HubRepo) -> Path | None:
        """The folder that a checkpoint names, or None if it names a model on the hub."""
        if _HUB_NAME.fullmatch(repo.repo_id):
            path = None if repo.revision else self._permitted(repo.repo_id)
            return path if path and path.is_dir() else None
        path = self.folder(repo.repo_id, "model")
        if not path.is_dir():
            raise UserError(f"the run's model {repo.repo_id!r} is no folder here; copy the model to {path}")
        return path

    def _permitted(self, text: str) -> Path | None:
        try:
            path = Path(text).resolve()  # through links and "..", so that neither can lead out
        except (OSError, RuntimeError):
            return None
        allowed = self.local_chain or any(path.is_relative_to(root.resolve()) for root in self.allowed)
        return path if allowed else None
