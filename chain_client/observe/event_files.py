"""The event log on disk: JSON lines in a folder for each wallet, with a file for each epoch."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from chain_client.observe.client_status import ClientStatus
from chain_client.observe.log import LOG_VERSION

MAX_FILE_BYTES = 64 << 20
_EARLY_LINES = 1000
_FILE_PREFIX = f'{{"version": {LOG_VERSION}, "time": "'.encode()


def write_event_files(root: Path, keep: int, entries: Iterator[tuple[str, ClientStatus]]) -> None:
    """Each entry is an event's JSON line, and the client's status after that event."""
    early = deque[str](maxlen=_EARLY_LINES)  # until the run and the wallet are known
    for line, status in entries:
        early.append(line)
        if started := status.started:
            break
    else:
        return
    with closing(_RotatingFiles(root / started.wallet, started.run_id, keep)) as files:
        for line in early:
            files.write(line, None)
        for line, status in entries:
            files.write(line, status.phase.epoch if status.phase else None)


class _RotatingFiles:
    """One run's files. Their numbers continue across restarts, and keep the order if the epoch goes back."""

    def __init__(self, folder: Path, run_id: str, keep: int) -> None:
        self._folder, self._run, self._keep = folder, quote(run_id, safe=""), max(keep, 1)
        self._name = re.compile(rf"{re.escape(self._run)}-([0-9]{{6,}})-(start|epoch[0-9]+)\.jsonl")
        self._file: BinaryIO | None = None
        self._label = "start"
        folder.mkdir(parents=True, exist_ok=True)
        self._resume()

    def write(self, line: str, epoch: int | None) -> None:
        label, data = self._label if epoch is None else f"epoch{epoch}", f"{line}\n".encode()
        if self._file is None or label != self._label or self._file.tell() + len(data) > MAX_FILE_BYTES:
            self._file = self._rotate(label)
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _resume(self) -> None:
        """Appends to the newest file. Otherwise a crash loop would rotate away the log of its cause."""
        for _, label, path in self._existing()[-1:]:
            if _is_ours(path):
                self._file, self._label = path.open("a+b"), label
                self._file.seek(-1, os.SEEK_END)
                if self._file.read() != b"\n":  # the last line was truncated
                    self._file.write(b"\n")

    def _rotate(self, label: str) -> BinaryIO:
        self.close()
        existing, self._label = self._existing(), label
        ours = [path for *_, path in existing if _is_ours(path)]
        for path in ours[::-1][self._keep - 1 :]:
            path.unlink(missing_ok=True)
        number = existing[-1][0] + 1 if existing else 1
        self._folder.mkdir(parents=True, exist_ok=True)
        return (self._folder / f"{self._run}-{number:06}-{label}.jsonl").open("xb")

    def _existing(self) -> list[tuple[int, str, Path]]:
        names = (self._name.fullmatch(path.name) for path in self._folder.glob("*.jsonl"))
        return sorted((int(name[1]), name[2], self._folder / name[0]) for name in names if name)


def _is_ours(path: Path) -> bool:
    """Whether this version wrote the file. A user's file or a newer client's may have a matching name."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(_FILE_PREFIX)) == _FILE_PREFIX
    return False
