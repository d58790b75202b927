"""A run's checkpoints on disk: folders that transformers loads, each appearing whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError

from chain_client.errors import UserError
from chain_client.protocol.checkpoint_choice import CheckpointId
from chain_client.swarm.files import FileList, describe, weights_hash

MANIFEST = "manifest.json"
UPLOADED_MANIFEST = "chain-client.json"  # in a bucket, the other name is that of Psyche's manifest
MANIFEST_VERSION = 1
_Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Manifest(BaseModel):
    """It says nothing of who wrote it or when, so that every client's is the same."""

    version: int
    run_id: str
    coordinator_account: str
    epoch: Annotated[int, Field(ge=0, lt=2**16)]
    step: Annotated[int, Field(ge=0, lt=2**32)]
    rounds_missed: Annotated[int, Field(ge=0, lt=2**32)]
    origin: _Hash
    weights_hash: _Hash
    files: FileList


@dataclass(frozen=True)
class Checkpoint:
    id: CheckpointId
    files: FileList
    folder: Path

    def is_intact(self) -> bool:
        """Reads every byte, so call it in a thread."""
        try:
            found = describe(self.folder / file.name for file in self.files)
        except OSError:
            return False
        return weights_hash(found) == weights_hash(self.files) == self.id.weights_hash


class CheckpointStore:
    """Several clients may share the folder: each works in hidden folders of its own, named by `writer`."""

    def __init__(
        self, root: Path, run_id: str, coordinator_account: str, writer: str, keep: int | None
    ) -> None:
        self._run_id, self._account, self._keep = run_id, coordinator_account, keep
        self._prefix = f"{quote(run_id, safe='')}-step"
        self._hidden = f".{coordinator_account[:8]}-{writer[:8]}"
        self.root, self._places = root, (root, root / coordinator_account)
        with self.reporting_disk_errors():
            root.mkdir(parents=True, exist_ok=True)
            # An earlier run with this id keeps its folders, and we go one level down.
            if not all(map(self._read, self._folders(root))):
                self.root = self._places[1]
            self.workspace("saving").rmdir()  # a folder that cannot be written is refused before any work
            self.unpin()  # what a killed client was uploading

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        found = filter(None, (self._read(path) for place in self._places for path in self._folders(place)))
        return sorted(found, key=lambda checkpoint: (checkpoint.id.epoch, checkpoint.id.step))

    def workspace(self, purpose: str, *, resume: bool = False) -> Path:
        folder = self.root / f"{self._hidden}-{purpose}"
        with self.reporting_disk_errors():
            if not resume:
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def require_room(self, size: int) -> None:
        if (free := shutil.disk_usage(self.root).free) < size:
            raise UserError(
                f"the model takes {size / 1e9:.1f} GB, and {self.root} has {free / 1e9:.1f} GB free; "
                "make room, or choose another --checkpoint-dir"
            )

    def commit(self, checkpoint: Checkpoint, *, elected: bool) -> Checkpoint:
        """Move a complete workspace to its name. Unless elected, it replaces no other one of its epoch."""
        name = f"{self._prefix}{checkpoint.id.step}"
        if checkpoint.folder.name == name:
            return checkpoint
        with self.reporting_disk_errors():
            if (self.root / name).exists() and self._read(self.root / name) is None:
                self.root = self._places[1]
                self.root.mkdir(exist_ok=True)
            target = self.root / name
            self._write_manifest(checkpoint)
            while not _renamed(checkpoint.folder, target):
                present = self._read(target)
                if present is None and self.root != self._places[1]:
                    raise UserError(f"{target} is not this run's checkpoint; move it away")
                if present and present.id == checkpoint.id and present.is_intact():
                    shutil.rmtree(checkpoint.folder)
                    break
                if present and present.id.epoch == checkpoint.id.epoch and not elected:
                    return checkpoint
                self._remove(target)
            _fsync(self.root)
            for old in self.checkpoints()[: -max(self._keep, 1)] if self._keep is not None else ():
                if old.folder != target:
                    self._remove(old.folder)
        return Checkpoint(checkpoint.id, checkpoint.files, target)

    def pin(self, checkpoint: Checkpoint) -> Path:
        """The files to upload, as hard links that outlast any client's pruning. Call it in a thread."""
        folder = self.workspace("uploading")
        names = {file.name: file.name for file in checkpoint.files} | {MANIFEST: UPLOADED_MANIFEST}
        with self.reporting_disk_errors():
            for name, uploaded in names.items():
                try:
                    (folder / uploaded).hardlink_to(checkpoint.folder / name)
                except OSError:  # not every file system has links
                    shutil.copyfile(checkpoint.folder / name, folder / uploaded)
        return folder

    def unpin(self) -> None:
        for place in self._places:
            shutil.rmtree(place / f"{self._hidden}-uploading", ignore_errors=True)

    def read_manifest(self, file: Path) -> Checkpoint | None:
        """None unless it describes a checkpoint of this run."""
        try:
            text = file.read_bytes()
            fields = json.loads(text)
            if fields["coordinator_account"] != self._account:
                return None
            if fields["version"] > MANIFEST_VERSION:
                raise UserError(f"{file.parent} was saved by a newer chain-client; upgrade to read it")
            manifest = Manifest.model_validate_json(text)
        except (OSError, ValueError, KeyError, TypeError, RecursionError, ValidationError):
            return None
        hashes = bytes.fromhex(manifest.origin), bytes.fromhex(manifest.weights_hash)
        id = CheckpointId(manifest.epoch, manifest.step, manifest.rounds_missed, *hashes)
        return Checkpoint(id, manifest.files, file.parent)

    def _write_manifest(self, checkpoint: Checkpoint) -> None:
        manifest = Manifest(
            version=MANIFEST_VERSION,
            run_id=self._run_id,
            coordinator_account=self._account,
            epoch=checkpoint.id.epoch,
            step=checkpoint.id.step,
            rounds_missed=checkpoint.id.rounds_missed,
            origin=checkpoint.id.origin.hex(),
            weights_hash=checkpoint.id.weights_hash.hex(),
            files=checkpoint.files,
        )
        (checkpoint.folder / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=2) + "\n")
        for path in (*checkpoint.folder.iterdir(), checkpoint.folder):
            _fsync(path)

    def _remove(self, folder: Path) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under its name.
        trash = self.workspace("removing")
        with suppress(FileNotFoundError):  # another client in this folder got there first
            folder.rename(trash / folder.name)
        shutil.rmtree(trash)

    def _folders(self, place: Path) -> list[Path]:
        pattern = re.compile(re.escape(self._prefix) + r"\d+")
        return [path for path in place.glob("*-step*") if pattern.fullmatch(path.name)]

    def _read(self, folder: Path) -> Checkpoint | None:
        return self.read_manifest(folder / MANIFEST)

    @contextmanager
    def reporting_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot keep checkpoints in {self.root} ({error.strerror}); "
                "check that disk, or choose another --checkpoint-dir"
            ) from None


def _renamed(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError:
        if target.exists():
            return False
        raise
    return True


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
