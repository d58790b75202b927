"""Token files on the web: one source of them, or a weighted mix of several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data.hosts import Hosts
from trainer.data.index import FileIndex, MixIndex
from trainer.data.locations import MAX_FILES, files_at
from trainer.data.mix import MAX_MIX_BYTES, Mix, Source, parse_mix
from trainer.data.remote_file import RemoteFile
from trainer.data.samples import Batch, require_range
from trainer.data.token_files import decode_tokens
from trainer.data.web import Web, parse_url, shown
from trainer.errors import TrainerError
from trainer.threads import in_parallel

_REQUEST_BYTES = 1 << 20  # neighbouring samples share a request, up to this size


@dataclass
class _Stretch:
    """Samples that lie one after another in a file, and the rows of the batch that they fill."""

    file: RemoteFile
    width: int
    span: range
    rows: list[int]


class HttpTokens:
    def __init__(self, data: Source | Mix, seq_len: int, vocab_size: int, web: Web) -> None:
        self._seq_len, self._vocab_size = seq_len, vocab_size
        self._sources = data.sources if isinstance(data, Mix) else (data,)
        self._files = _find_files(self._sources, web)
        # Counting is quick and shuffling is not, so whatever is refused is refused before any shuffle.
        counts = [len(self._index(which, seed=None)) for which in range(len(self._sources))]
        self._length = sum(counts)
        if not self._length:
            raise TrainerError(
                f"no .ds, .bin or .npy file at the run's data location holds more than {seq_len + 1} tokens: "
                "check the location, add data or shorten the sequence length"
            )
        self._mix = MixIndex(data.weights or counts, counts, data.seed) if isinstance(data, Mix) else None
        self._indexes = [self._index(which, source.seed) for which, source in enumerate(self._sources)]

    def __len__(self) -> int:
        return self._length

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, len(self), "the run's data")
        stretches = self._stretches(range(first, last + 1))
        in_parallel(RemoteFile.check, list({stretch.file for stretch in stretches}))
        tokens = np.empty((last - first + 1, self._seq_len), np.int32)
        for stretch, samples in zip(stretches, in_parallel(self._download, stretches), strict=True):
            tokens[stretch.rows] = samples
        return Batch(tokens)

    def _index(self, which: int, seed: bytes | None) -> FileIndex:
        width, sizes = self._sources[which].width, [file.size() for file in self._files[which]]
        return FileIndex(sizes, self._seq_len * width, margin=width, seed=seed)

    def _stretches(self, samples: Iterable[int]) -> list[_Stretch]:
        entries = (self._mix.locate(sample) if self._mix else (0, sample) for sample in samples)
        places = ((which, *self._indexes[which].locate(own), row) for row, (which, own) in enumerate(entries))
        stretches: list[_Stretch] = []
        for which, number, offset, row in sorted(places):
            file, width = self._files[which][number], self._sources[which].width
            end, last = offset + self._seq_len * width, stretches[-1] if stretches else None
            if last and last.file is file and last.span.stop == offset and len(last.span) < _REQUEST_BYTES:
                last.span = range(last.span.start, end)
                last.rows.append(row)
            else:
                stretches.append(_Stretch(file, width, range(offset, end), [row]))
        return stretches

    def _download(self, stretch: _Stretch) -> NDArray[np.int32]:
        content = stretch.file.read(stretch.span)
        tokens = decode_tokens(content, stretch.width, self._vocab_size, stretch.file.name)
        return tokens.reshape(-1, self._seq_len)


def open_http(source: Source, seq_len: int, vocab_size: int, hosts: Hosts) -> HttpTokens:
    return HttpTokens(source, seq_len, vocab_size, Web(hosts))


def open_mix(address: str, seq_len: int, vocab_size: int, hosts: Hosts) -> HttpTokens:
    web, url = Web(hosts), parse_url(address)
    return HttpTokens(parse_mix(web.document(url, MAX_MIX_BYTES), shown(url)), seq_len, vocab_size, web)


def _find_files(sources: Sequence[Source], web: Web) -> list[list[RemoteFile]]:
    """Each source's, with their sizes known. One of each has been tried, if only a listing gave them."""
    found: list[list[RemoteFile]] = []
    for source in sources:
        found.append(files_at(source.location, web, room=MAX_FILES - sum(map(len, found))))
    in_parallel(RemoteFile.check, [files[0] for files in found if files])
    in_parallel(RemoteFile.size, [file for files in found for file in files])
    return found
