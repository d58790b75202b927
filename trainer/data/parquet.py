"""Preprocessed Parquet: a sample in each row, with optional labels, positions and packed documents."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trainer.data.parquet_files import training_files
from trainer.data.samples import ENDLESS, IGNORED, Batch, Samples, require_range
from trainer.errors import TrainerError

INPUTS, LABELS, POSITIONS, LENGTHS = "inputs", "labels", "position_ids", "sequence_lengths"
_BLOCK_TOKENS = 1 << 19  # decoded at once, however large the row group
_CACHED_BLOCKS = 8
_MAX_GROUP_TOKENS = 1 << 30
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_AGAIN = "prepare the data again"


def open_preprocessed(source: Path | str, seq_len: int, vocab_size: int) -> Samples:
    """A `Path` is a folder, and a `str` a data set on the Hugging Face hub. Blocks.

    Sample numbers past the last row start again from the first.
    """
    return _Rows(training_files(source), seq_len, vocab_size)


def row_length(source: Path | str) -> int:
    """The sequence length that the data was prepared for. Blocks."""
    for file in training_files(source):
        with _opened(file) as parquet:
            _require_columns(file, parquet.schema_arrow)
            for row in parquet.iter_batches(1, columns=[INPUTS]):
                return len(row[INPUTS].flatten())
    raise TrainerError(f"{str(source)!r} has no rows: {_AGAIN}")


@dataclass(frozen=True)
class _Group:
    file: Path
    number: int
    rows: int
    columns: tuple[str, ...]


class _Rows:
    def __init__(self, files: list[Path], seq_len: int, vocab_size: int) -> None:
        if seq_len < 2:
            raise TrainerError(f"a sequence length of {seq_len} leaves nothing to predict: use 2 or more")
        self._seq_len, self._vocab_size = seq_len, vocab_size
        self._groups = [group for file in files for group in _row_groups(file, seq_len)]
        if not self._groups:
            raise TrainerError(f"{str(files[0].parent)!r} has no rows: {_AGAIN}")
        first = self._groups[0]
        if odd := next((group for group in self._groups if group.columns != first.columns), None):
            raise TrainerError(f"{str(odd.file)!r} has other columns than {first.file.name!r}: {_AGAIN}")
        self._starts = list(accumulate((group.rows for group in self._groups), initial=0))
        self._block_rows = max(1, _BLOCK_TOKENS // seq_len)
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[int, int], Batch] = OrderedDict()
        # Parquet cannot seek within a group. Runs read forwards, so the last reader is kept where it stopped.
        self._cursor: tuple[int, int, Iterator[Any]] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, ENDLESS, "the data")
        with self._lock:
            rows = [self._row(number % len(self)) for number in range(first, last + 1)]
        inputs, labels, positions, lengths = zip(*rows, strict=True)
        return Batch(
            np.stack(inputs),
            None if labels[0] is None else np.stack(labels),
            None if positions[0] is None else np.stack(positions),
            None if lengths[0] is None else lengths,
        )

    def _row(self, number: int) -> list[Any]:
        group = bisect_right(self._starts, number) - 1
        block, row = divmod(number - self._starts[group], self._block_rows)
        if (group, block) not in self._cache:
            self._cache[group, block] = self._load(group, block)
            if len(self._cache) > _CACHED_BLOCKS:
                self._cache.popitem(last=False)
        self._cache.move_to_end((group, block))
        batch = self._cache[group, block]
        columns = (batch.input_ids, batch.labels, batch.position_ids, batch.sequence_lengths)
        return [None if column is None else column[row] for column in columns]

    def _load(self, which: int, block: int) -> Batch:
        group, cursor, self._cursor = self._groups[which], self._cursor, None
        if cursor is None or cursor[0] != which or cursor[1] > block:
            cursor = which, 0, _blocks(group, self._block_rows)
        _, position, blocks = cursor
        for _ in range(position, block + 1):
            rows = next(blocks, None)
        if rows is None or len(rows) != min(self._block_rows, group.rows - block * self._block_rows):
            raise TrainerError(f"{str(group.file)!r} lacks rows that it listed at the start: restore it")
        self._cursor = which, block + 1, blocks
        try:
            return _checked(rows, self._seq_len, self._vocab_size)
        except ValueError as fault:
            raise TrainerError(f"{str(group.file)!r} {fault}") from None


def _blocks(group: _Group, rows: int) -> Iterator[Any]:
    with _opened(group.file) as parquet:
        yield from parquet.iter_batches(rows, [group.number], list(group.columns), use_threads=False)


def _checked(rows: Any, seq_len: int, vocab_size: int) -> Batch:
    def matrix(name: str, limit: int, what: str) -> NDArray[np.int32]:
        values, sizes = _flat(rows, name)
        if (sizes != seq_len).any():
            raise ValueError(_other_length(name, seq_len))
        beyond = ((values < 0) | (values >= limit)) & ((values != IGNORED) | (name != LABELS))
        if beyond.any():
            raise ValueError(f"holds {values[beyond][0]} in {name}, outside {what} of {limit}: {_AGAIN}")
        return values.astype(np.int32).reshape(-1, seq_len)

    names, vocabulary = rows.schema.names, "the model's vocabulary"
    return Batch(
        matrix(INPUTS, vocab_size, vocabulary),
        matrix(LABELS, vocab_size, vocabulary) if LABELS in names else None,
        matrix(POSITIONS, seq_len, "the sequence length") if POSITIONS in names else None,
        _documents(rows, seq_len) if LENGTHS in names else None,
    )


def _documents(rows: Any, seq_len: int) -> list[tuple[int, ...]]:
    """Each row's lengths, which add up to `seq_len`: padding that a row leaves out counts as a document."""
    values, sizes = _flat(rows, LENGTHS)
    documents = []
    for row in np.split(values, sizes.cumsum()[:-1]):
        lengths = row.tolist()
        lengths.append(seq_len - sum(lengths))
        if min(lengths) < 0:
            raise ValueError(f"has {LENGTHS} that do not fit a row of {seq_len} tokens: {_AGAIN}")
        documents.append(tuple(length for length in lengths if length))
    return documents


def _flat(rows: Any, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """A column's values end to end, and how many each row has."""
    column = rows[name]
    values = column.flatten()
    if column.null_count or values.null_count:
        raise ValueError(f"has nulls in {name}: {_AGAIN}")
    return values.to_numpy(), column.value_lengths().to_numpy()


def _other_length(name: str, seq_len: int) -> str:
    return f"has rows whose {name} are not {seq_len} long: set max_seq_len to the data's, or {_AGAIN}"


def _row_groups(file: Path, seq_len: int) -> Iterator[_Group]:
    """From the footer alone, which is enough to refuse a file that is too large or of another length."""
    with _opened(file) as parquet:
        columns, footer = _require_columns(file, parquet.schema_arrow), parquet.metadata
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if group.num_rows <= 0:
                continue
            tokens = group.num_rows * seq_len
            for chunk in map(group.column, range(group.num_columns)):
                name = chunk.path_in_schema.split(".")[0]
                if name in columns and name != LENGTHS and chunk.num_values != tokens:
                    raise TrainerError(f"{str(file)!r} {_other_length(name, seq_len)}")
                if name in columns and chunk.num_values > _MAX_GROUP_TOKENS:
                    raise TrainerError(
                        f"{str(file)!r} has a row group of over {_MAX_GROUP_TOKENS:,} tokens: "
                        "write it with smaller ones"
                    )
            yield _Group(file, number, group.num_rows, columns)


def _require_columns(file: Path, schema: Any) -> tuple[str, ...]:
    if INPUTS not in schema.names:
        raise TrainerError(
            f"{str(file)!r} has no {INPUTS} column: turn text into samples with `chain-client tokenize`"
        )
    columns = tuple(name for name in (INPUTS, LABELS, POSITIONS, LENGTHS) if name in schema.names)
    for name in columns:
        kind = schema.field(name).type if schema.names.count(name) == 1 else None
        if not isinstance(kind, _LISTS) or not pa.types.is_integer(kind.value_type):
            raise TrainerError(f"{name} in {str(file)!r} is not one column of lists of integers: {_AGAIN}")
    return columns


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        # With a buffer, pages are read as they are needed and not a whole column at a time.
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except (OSError, ValueError, pa.ArrowException) as error:
        raise TrainerError(
            f"cannot read {str(file)!r} as Parquet ({str(error)!r:.120}): fetch or write it again"
        ) from None
