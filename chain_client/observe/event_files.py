"""The event log on disk: JSON lines in a folder for each wallet, a file for each epoch of a run."""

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

MOST_BYTES = 64 << 20
_EARLY_LINES = 1000
_OUR_OPENING = f'{{"version": {LOG_VERSION}, "time": "'.encode()


def write_event_files(root: Path, keep: int, entries: Iterator[tuple[str, ClientStatus]]) -> None:
    """Each entry is a line, and the picture that followed it."""
    early = deque[str](maxlen=_EARLY_LINES)  # until the run and the wallet are known
    for line, picture in entries:
        early.append(line)
        if started := picture.started:
            break
    else:
        return
    with closing(_Series(root / started.wallet, started.run_id, keep)) as series:
        for line in early:
            series.write(line, None)
        for line, picture in entries:
            series.write(line, picture.phase.epoch if picture.phase else None)


class _Series:
    """One run's files. Their numbers go on across restarts, and order them even if the epoch goes back."""

    def __init__(self, folder: Path, run_id: str, keep: int) -> None:
        self._folder, self._run, self._keep = folder, quote(run_id, safe=""), max(keep, 1)
        self._name = re.compile(rf"{re.escape(self._run)}-([0-9]{{6,}})-(start|epoch[0-9]+)\.jsonl")
        self._file: BinaryIO | None = None
        self._label = "start"
        folder.mkdir(parents=True, exist_ok=True)
        self._resume()

    def write(self, line: str, epoch: int | None) -> None:
        label, data = self._label if epoch is None else f"epoch{epoch}", f"{line}\n".encode()
        if self._file is None or label != self._label or self._file.tell() + len(data) > MOST_BYTES:
            self._file = self._begin(label)
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _resume(self) -> None:
        """With a new file at each start, a client that keeps crashing would push out the reason why."""
        for _, label, path in self._listed()[-1:]:
            if _is_ours(path):
                self._file, self._label = path.open("a+b"), label
                self._file.seek(-1, os.SEEK_END)
                if self._file.read() != b"\n":  # it was cut off in mid-line
                    self._file.write(b"\n")

    def _begin(self, label: str) -> BinaryIO:
        self.close()
        listed, self._label = self._listed(), label
        ours = [path for *_, path in listed if _is_ours(path)]
        for path in ours[::-1][self._keep - 1 :]:
            path.unlink(missing_ok=True)
        number = listed[-1][0] + 1 if listed else 1
        self._folder.mkdir(parents=True, exist_ok=True)
        return (self._folder / f"{self._run}-{number:06}-{label}.jsonl").open("xb")

    def _listed(self) -> list[tuple[int, str, Path]]:
        names = (self._name.fullmatch(path.name) for path in self._folder.glob("*.jsonl"))
        return sorted((int(name[1]), name[2], self._folder / name[0]) for name in names if name)


def _is_ours(path: Path) -> bool:
    """A name alone proves nothing, and a newer client's files are not ours to touch."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(_OUR_OPENING)) == _OUR_OPENING
    return False
