"""A folder of token files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.data.index import FileIndex
from trainer.data.samples import Batch
from trainer.errors import TrainerError

_SUFFIXES = (".ds", ".bin", ".npy")
_NUMPY_MAGIC = b"\x93NUMPY"


def token_bytes(vocab_size: int) -> int:
    return 2 if vocab_size <= 1 << 16 else 4


class LocalTokens:
    """Headerless little-endian tokens, from a folder's files in name order."""

    def __init__(self, folder: Path, seq_len: int, vocab_size: int, *, seed: bytes | None = None) -> None:
        if seq_len < 2:
            raise TrainerError(f"a sequence length of {seq_len} leaves nothing to predict: use 2 or more")
        self._folder, self._vocab_size = folder, vocab_size
        self._width = token_bytes(vocab_size)
        self._sample_bytes = seq_len * self._width
        try:
            self._files = _token_files(folder)
            sizes = [_headerless_size(file) for file in self._files]
        except OSError as error:
            raise _unreadable(folder, error) from None
        self._index = FileIndex(sizes, self._sample_bytes, seed=seed)
        if not self._index:
            raise TrainerError(
                f"no file in {str(folder)!r} holds more than {seq_len} tokens: "
                "add data or shorten the sequence length"
            )

    def __len__(self) -> int:
        return len(self._index)

    def read(self, first: int, last: int) -> Batch:
        if not 0 <= first <= last < len(self):
            raise TrainerError(
                f"samples {first} to {last} were asked for, but {str(self._folder)!r} holds {len(self)}: "
                "add data or shorten the run"
            )
        return Batch(np.stack([self._sample(number) for number in range(first, last + 1)]))

    def _sample(self, number: int) -> NDArray[np.int32]:
        which, offset = self._index.locate(number)
        file = self._files[which]
        try:
            with file.open("rb", buffering=0) as stream:
                stream.seek(offset)
                data = stream.read(self._sample_bytes)
        except OSError as error:
            raise _unreadable(file, error) from None
        if len(data) < self._sample_bytes:
            raise TrainerError(f"{str(file)!r} has shrunk since training began: restore it")
        tokens = np.frombuffer(data, dtype=f"<u{self._width}")
        if (largest := int(tokens.max())) >= self._vocab_size:
            raise TrainerError(
                f"{str(file)!r} holds token {largest}, beyond the model's vocabulary of {self._vocab_size}: "
                f"tokenize with the model's tokenizer, at {self._width} bytes a token"
            )
        return tokens.astype(np.int32)


def _token_files(folder: Path) -> list[Path]:
    # Hidden files are left out: macOS drops a ._name.bin beside each file that it copies.
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir()
    ]
    if not files:
        raise TrainerError(f"{str(folder)!r} has no .ds, .bin or .npy file: name a folder of token files")
    return sorted(files, key=lambda file: file.name)


def _headerless_size(file: Path) -> int:
    size = file.stat().st_size
    if size:  # a pipe has no size, and opening it would block
        with file.open("rb") as stream:
            if stream.read(len(_NUMPY_MAGIC)) == _NUMPY_MAGIC:
                raise TrainerError(
                    f"{str(file)!r} has a NumPy header, which would be read as tokens: "
                    "write it with array.tofile(), not numpy.save()"
                )
    return size


def _unreadable(path: Path, error: OSError) -> TrainerError:
    name = str(error.filename or path)
    return TrainerError(f"cannot read tokens from {name!r} ({error.strerror}): check the run's data location")
