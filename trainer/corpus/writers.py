"""The two formats that runs read: token files, and Parquet rows of packed examples."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trainer.corpus.tokenizer import Tokens
from trainer.data.parquet import COLUMNS
from trainer.data.samples import IGNORED

FILE_TOKENS = 1 << 28
GROUP_TOKENS = 1 << 19
_OPEN_ROWS = 64
_SCHEMA = pa.schema({name: pa.list_(pa.int32()) for name in COLUMNS})


def write_token_files(folder: Path, chunks: Iterable[NDArray[Any]]) -> int:
    """Returns how many tokens there were."""
    folder.mkdir()
    source, written = iter(chunks), 0
    for number, first in enumerate(source):
        with (folder / f"{number:05}.ds").open("wb") as file:
            for tokens in chain([first], source):
                file.write(tokens.tobytes())
                written += len(tokens)
                if file.tell() >= FILE_TOKENS * tokens.itemsize:
                    break
    return written


def write_rows(folder: Path, examples: Iterable[Tokens], seq_len: int, padding: int) -> tuple[int, int]:
    """Returns how many tokens and rows there were. Tokens that are left out of the loss come as `~token`."""
    folder.mkdir()
    rows = _packed(examples, seq_len)
    groups = iter(lambda: list(islice(rows, max(1, GROUP_TOKENS // seq_len))), [])
    tokens = written = 0
    for number, first in enumerate(groups):
        # A reader takes the files whose names start with "train", so validation files have that name too.
        with pq.ParquetWriter(folder / f"train-{number:05}.parquet", _SCHEMA, compression="zstd") as file:
            for group in islice(chain([first], groups), FILE_TOKENS // GROUP_TOKENS):
                columns = zip(*(_row(row, seq_len, padding) for row in group), strict=True)
                file.write_table(pa.table(list(map(list, columns)), schema=_SCHEMA))
                tokens += sum(len(example) for row in group for example in row)
                written += len(group)
    return tokens, written


def _packed(examples: Iterable[Tokens], seq_len: int) -> Iterator[list[Tokens]]:
    """Each example goes into the fullest open row that has room, and the fullest row is closed first."""
    rows: list[list[Tokens]] = []
    room: list[int] = []
    for example in examples:
        fitting = [(free, row) for row, free in enumerate(room) if free >= len(example)]
        if not fitting:
            if len(rows) == _OPEN_ROWS:
                fullest = room.index(min(room))
                del room[fullest]
                yield rows.pop(fullest)
            rows.append([])
            room.append(seq_len)
        row = min(fitting)[1] if fitting else -1
        rows[row].append(example)
        room[row] -= len(example)
    yield from rows


def _row(examples: list[Tokens], seq_len: int, padding: int) -> tuple[NDArray[np.int32], ...]:
    if spare := seq_len - sum(map(len, examples)):
        examples = [*examples, np.full(spare, ~padding, np.int32)]
    marked, lengths = np.concatenate(examples), np.array(list(map(len, examples)), np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    return np.maximum(marked, ~marked), np.where(marked < 0, IGNORED, marked), positions, lengths
