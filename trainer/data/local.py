"""A folder of token files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.data.index import FileIndex
from trainer.data.samples import Batch, require_range, require_seq_len
from trainer.data.token_files import HEADER_BYTES, SUFFIXES, decode_tokens, require_headerless
from trainer.errors import TrainerError


def token_bytes(vocab_size: int) -> int:
    return 2 if vocab_size <= 1 << 16 else 4


class LocalTokens:
    """Headerless little-endian tokens, from a folder's files in name order."""

    def __init__(
        self, folder: Path, seq_len: int, vocab_size: int, *, seed: bytes | None = None, width: int = 0
    ) -> None:
        """`width` is the bytes in a token. By default the vocabulary's size decides it."""
        require_seq_len(seq_len)
        self._folder, self._seq_len, self._vocab_size = folder, seq_len, vocab_size
        self._width = width or token_bytes(vocab_size)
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
        require_range(first, last, self._seq_len, len(self), repr(str(self._folder)))
        return Batch(np.stack([self._sample(number) for number in range(first, last + 1)]))

    def _sample(self, number: int) -> NDArray[np.int32]:
        file_number, offset = self._index.locate(number)
        file = self._files[file_number]
        try:
            with file.open("rb", buffering=0) as stream:
                stream.seek(offset)
                data = stream.read(self._sample_bytes)
        except OSError as error:
            raise _unreadable(file, error) from None
        if len(data) < self._sample_bytes:
            raise TrainerError(f"{str(file)!r} has shrunk since training began: restore it")
        return decode_tokens(data, self._width, self._vocab_size, repr(str(file)))


def _token_files(folder: Path) -> list[Path]:
    # Hidden files are skipped: macOS writes a ._name.bin beside each file that it copies.
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in SUFFIXES and not file.name.startswith(".") and not file.is_dir()
    ]
    if not files:
        raise TrainerError(f"{str(folder)!r} has no .ds, .bin or .npy file: give a folder of token files")
    return sorted(files, key=lambda file: file.name)


def _headerless_size(file: Path) -> int:
    size = file.stat().st_size
    if size:  # a pipe has no size, and opening it would block
        with file.open("rb") as stream:
            require_headerless(stream.read(HEADER_BYTES), repr(str(file)))
    return size


def _unreadable(path: Path, error: OSError) -> TrainerError:
    name = str(error.filename or path)
    return TrainerError(f"cannot read tokens from {name!r} ({error.strerror}): check the run's data location")
