"""Finding input files, and reading them a little at a time."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.token_files import SUFFIXES
from trainer.errors import TrainerError
from trainer.files import as_text

InputRecord = tuple[str, dict[str, Any]]  # with its line or row, for messages

MAX_RECORD = 64 << 20  # characters
_JSON = json.JSONDecoder(strict=False)
_RECORD_START = re.compile(r"[^\s,\ufeff]")  # files joined with `cat` keep their byte order marks
_TEXT_AT_ONCE = 1 << 16
_ROWS_AT_ONCE = 64
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_JSONL = (".jsonl", ".ndjson", ".json")
_FOUND_IN_FOLDERS = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")
_UNSUPPORTED = (".csv", ".tsv", ".xlsx", ".arrow", *SUFFIXES)


@dataclass
class InputFile:
    path: Path
    size: int
    done: int = 0  # bytes read so far

    def __str__(self) -> str:
        return repr(str(self.path))

    @property
    def has_records(self) -> bool:
        return _suffix(self.path) in (*_JSONL, ".parquet")

    def text(self) -> Iterator[str]:
        """The whole file, in chunks of any length."""
        codec = _CODECS.get(self.path.suffix.lower())
        with self._reading(), self.path.open("rb") as file, as_text(pa.input_stream(file, codec)) as stream:
            while text := stream.read(_TEXT_AT_ONCE):
                if "\0" in text:
                    raise TrainerError(f"{self} has a zero byte, which text does not: remove it, or the file")
                self.done = file.tell()
                yield text

    def records(self, wanted: Callable[[list[str]], Iterable[str]]) -> Iterator[InputRecord]:
        """From Parquet, only the `wanted` columns are read."""
        if _suffix(self.path) == ".parquet":
            return self._rows(wanted)
        return self._objects()

    def _objects(self) -> Iterator[InputRecord]:
        """The objects of a JSONL file, or of one JSON list, which may be far larger than memory."""
        chunks = self.text()
        text = next(chunks, "")
        in_list = text.lstrip().startswith("[")
        at, line, item = text.index("[") + 1 if in_list else 0, 1, 1
        while True:
            start = found.start() if (found := _RECORD_START.search(text, at)) else len(text)
            line += text.count("\n", at, start)
            origin = f"item {item} of {self}" if in_list else f"line {line} of {self}"
            if in_list and text.startswith("]", start):
                if any(rest.strip() for rest in chain([text[start + 1 :]], chunks)):
                    raise TrainerError(f"{self} has more text after its list: put one object on each line")
                return
            try:
                record, at = _JSON.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # The record may not have been read whole yet. Doubling the text keeps the retries few.
                text, at = text[start:], 0
                more = "".join(islice(chunks, 1 + len(text) // _TEXT_AT_ONCE))
                if not (text or more or in_list):
                    return
                if not more or len(text) > MAX_RECORD:
                    cause = getattr(error, "msg", "nested too deeply, or too long a number")
                    raise TrainerError(
                        f"{origin} is truncated, too long or not JSON ({cause}): fix it"
                    ) from None
                text += more
                continue
            if not isinstance(record, dict) or at - start > MAX_RECORD:
                raise TrainerError(
                    f"{origin} is not a JSON object of at most {MAX_RECORD:,} characters: fix it"
                )
            yield origin, record
            line, item = line + text.count("\n", start, at), item + 1

    def _rows(self, wanted: Callable[[list[str]], Iterable[str]]) -> Iterator[InputRecord]:
        with self._reading(), pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as table:
            columns, number = list(wanted(table.schema_arrow.names)), 0
            for group in range(table.num_row_groups):
                for rows in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                    for record in rows.to_pylist():
                        number += 1
                        self.done = self.size * number // max(number, table.metadata.num_rows)
                        yield f"row {number} of {self}", record

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            fix = "save it as UTF-8, or if it is compressed, end its name in .gz or .zst"
            raise TrainerError(f"{self} is not UTF-8 text: {fix}") from None
        except (OSError, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or f"{error!s:.120}"
            raise TrainerError(f"cannot read {self} ({reason}): fix it, or leave it out") from None
        self.done = self.size


def find_sources(inputs: Iterable[Path]) -> tuple[list[InputFile], list[Path]]:
    """The files to read, each once and in order, and the other files that were found in folders."""
    sources: dict[Path, InputFile] = {}
    skipped = []
    try:
        for given in inputs:
            files = [given]
            if given.is_dir():
                found = list(_walk(given))
                files = [file for file in found if _is_data(file)]
                skipped += [file for file in found if not _is_data(file)]
                if not files:
                    kinds = ", ".join(_FOUND_IN_FOLDERS)
                    raise TrainerError(f"{str(given)!r} has no {kinds} file: list the files one by one")
            for file in files:
                source = _input_file(file)
                sources.setdefault(file.resolve(), source)
    except OSError as error:
        raise TrainerError(f"cannot read {error.filename!r} ({error.strerror}): check the path") from None
    return list(sources.values()), [file for file in skipped if file.resolve() not in sources]


def _input_file(file: Path) -> InputFile:
    source = InputFile(file, file.stat().st_size)
    if not file.is_file():
        raise TrainerError(f"{source} is not a file: save it as one, with a name that shows its format")
    if _suffix(file) in _UNSUPPORTED:
        raise TrainerError(f"{source} is not text, JSONL or Parquet: convert it to one of those")
    return source


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        # Links to folders are not followed. They are listed, so that the user gets a warning.
        yield from (Path(parent, name) for name in folders if Path(parent, name).is_symlink())


def _is_data(file: Path) -> bool:
    # In a dataset's folder, a .json file is usually metadata, and a compressed one is data.
    return _suffix(file) in _FOUND_IN_FOLDERS or (_suffix(file) == ".json" != file.suffix.lower())


def _suffix(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _CODECS else file).suffix.lower()
