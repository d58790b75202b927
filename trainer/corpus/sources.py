"""Finding input files, and reading them a little at a time."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.token_files import SUFFIXES
from trainer.errors import TrainerError
from trainer.files import as_text

Record = tuple[str, dict[str, Any]]  # with its place, for messages

MAX_LINE = 64 << 20  # characters of one JSON record
_JSON = json.JSONDecoder(strict=False)
_ITEM_START = re.compile(r"[^\s,]")
_TEXT_AT_ONCE = 1 << 16
_ROWS_AT_ONCE = 64
_COMPRESSED = (".gz", ".zst", ".zstd")
_JSONL = (".jsonl", ".ndjson", ".json")
_FOUND_IN_FOLDERS = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")
_REFUSED = (".csv", ".tsv", ".xlsx", ".arrow", *SUFFIXES)


@dataclass
class Source:
    path: Path
    size: int
    done: int = 0  # bytes read so far

    def __str__(self) -> str:
        return repr(str(self.path))

    @property
    def has_records(self) -> bool:
        return _suffix(self.path) in (*_JSONL, ".parquet")

    def text(self) -> Iterator[str]:
        """The whole file, in stretches of any length."""
        yield from self._decoded(lambda stream: stream.read(_TEXT_AT_ONCE))

    def records(self, wanted: Callable[[list[str]], Iterable[str]]) -> Iterator[Record]:
        """Of a table, only the `wanted` columns are read."""
        if _suffix(self.path) == ".parquet":
            return self._rows(wanted)
        return self._items() if next(self.text(), "").lstrip().startswith("[") else self._lines()

    def _items(self) -> Iterator[Record]:
        """Of one JSON list, which may be far larger than memory."""
        stretches = self.text()
        text, at = next(stretches).lstrip(), 1
        for number in count(1):
            place, record = f"item {number} of {self}", None
            while record is None:
                at = found.start() if (found := _ITEM_START.search(text, at)) else len(text)
                if text.startswith("]", at):
                    if any(rest.strip() for rest in chain([text[at + 1 :]], stretches)):
                        raise TrainerError(f"{self} goes on after its list: put one object on each line")
                    return
                try:
                    record, at = _JSON.raw_decode(text, at)
                    record = record or {}
                except (ValueError, RecursionError):
                    # The item may only be cut short. Doubling the text keeps the retries few.
                    text, at = text[at:], 0
                    more = "".join(islice(stretches, 1 + len(text) // _TEXT_AT_ONCE))
                    if not more or len(text) > MAX_LINE:
                        raise TrainerError(f"{place} is not JSON, or is cut short: mend it") from None
                    text += more
            if not isinstance(record, dict):
                raise TrainerError(f"{place} is not a JSON object: make each item one")
            yield place, record

    def _lines(self) -> Iterator[Record]:
        for number, line in enumerate(self._decoded(lambda stream: stream.readline(MAX_LINE + 1)), start=1):
            place = f"line {number} of {self}"
            if len(line) > MAX_LINE:
                raise TrainerError(f"{place} is over {MAX_LINE:,} characters: put one record on each line")
            # Files that were joined end to end keep their byte order marks.
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            try:
                record = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                record = error
            if not isinstance(record, dict):
                fault = f" ({record.msg})" if isinstance(record, json.JSONDecodeError) else ""
                raise TrainerError(f"{place} is not a JSON object{fault}: put one on each line")
            yield place, record

    def _rows(self, wanted: Callable[[list[str]], Iterable[str]]) -> Iterator[Record]:
        with self._explained(), pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as table:
            columns, number = list(wanted(table.schema_arrow.names)), 0
            for group in range(table.num_row_groups):
                for rows in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                    for record in rows.to_pylist():
                        number += 1
                        self.done = self.size * number // max(number, table.metadata.num_rows)
                        yield f"row {number} of {self}", record

    def _decoded(self, read: Callable[[TextIO], str]) -> Iterator[str]:
        with self._explained(), self.path.open("rb") as file, as_text(_decompressed(file)) as stream:
            while text := read(stream):
                if "\0" in text:
                    raise TrainerError(
                        f"{self} has a zero byte, unlike text: remove it, or leave the file out"
                    )
                self.done = file.tell()
                yield text

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise TrainerError(f"{self} is not UTF-8 text: save it as UTF-8, or leave it out") from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or f"{error!s:.120}"
            raise TrainerError(f"cannot read {self} ({reason}): mend it, or leave it out") from None
        self.done = self.size


def find_sources(inputs: Iterable[Path]) -> tuple[list[Source], list[Path]]:
    """The files to read, each once and in order, and those that a folder had besides."""
    sources: dict[Path, Source] = {}
    left_out = []
    try:
        for given in inputs:
            files = [given]
            if given.is_dir():
                found = list(_walk(given))
                files = [file for file in found if _is_data(file)]
                left_out += [file for file in found if not _is_data(file)]
                if not files:
                    kinds = ", ".join(_FOUND_IN_FOLDERS)
                    raise TrainerError(f"{str(given)!r} has no {kinds} file: name the files themselves")
            for file in files:
                source = _source(file)
                sources.setdefault(file.resolve(), source)
    except OSError as error:
        raise TrainerError(f"cannot read {error.filename!r} ({error.strerror}): check the path") from None
    return list(sources.values()), [file for file in left_out if file.resolve() not in sources]


def _source(file: Path) -> Source:
    source = Source(file, file.stat().st_size)
    if not file.is_file():
        raise TrainerError(f"{source} is not a file: save it as one, with a name that tells its format")
    if _suffix(file) in _REFUSED:
        raise TrainerError(f"{source} is not text, JSONL or Parquet: convert it to one of those")
    return source


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        # Links to folders are not followed. They are listed, so that nobody thinks that they were.
        yield from (Path(parent, name) for name in folders if Path(parent, name).is_symlink())


def _is_data(file: Path) -> bool:
    # A bare .json beside the data describes it. Compressed, it is the data.
    return _suffix(file) in _FOUND_IN_FOLDERS or (_suffix(file) == ".json" != file.suffix.lower())


def _suffix(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


def _decompressed(file: io.BufferedReader) -> Any:
    magic = file.peek(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(file, "zstd")
    return file
