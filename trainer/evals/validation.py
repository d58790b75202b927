"""The samples for a validation loss."""

from pathlib import Path

from trainer.corpus.prepared import VALIDATION, require_made_for
from trainer.data import LocalTokens, Samples
from trainer.data.parquet import open_preprocessed, row_length


def open_validation(folder: Path, vocab_size: int, seq_len: int) -> tuple[Samples, int]:
    """With the samples' length: `seq_len` for token files, and its own for Parquet.

    Of a folder that `tokenize` wrote, this takes the validation split.
    """
    folder = folder / VALIDATION if (folder / VALIDATION).is_dir() else folder
    require_made_for(folder.absolute(), vocab_size)
    if any(folder.glob("*.parquet")):
        seq_len = row_length(folder)
        return open_preprocessed(folder, seq_len, vocab_size), seq_len
    return LocalTokens(folder, seq_len, vocab_size), seq_len
