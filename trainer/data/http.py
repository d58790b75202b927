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
from trainer.data.web import WebClient, parse_url, redacted
from trainer.errors import TrainerError
from trainer.threads import in_parallel

_REQUEST_BYTES = 1 << 20  # neighbouring samples share a request, up to this size


@dataclass
class _RangeRequest:
    """Consecutive samples of one file, and the rows of the batch that they fill."""

    file: RemoteFile
    width: int
    span: range
    rows: list[int]


class HttpTokens:
    def __init__(self, data: Source | Mix, seq_len: int, vocab_size: int, web: WebClient) -> None:
        self._seq_len, self._vocab_size = seq_len, vocab_size
        self._sources = data.sources if isinstance(data, Mix) else (data,)
        self._files = _find_files(self._sources, web)
        # Shuffling is slow, so the sizes are checked first.
        counts = [len(self._index(source_number, seed=None)) for source_number in range(len(self._sources))]
        self._length = sum(counts)
        if not self._length:
            raise TrainerError(
                f"no .ds, .bin or .npy file at the run's data location holds more than {seq_len + 1} tokens: "
                "check the location, add data or shorten the sequence length"
            )
        self._mix = MixIndex(data.weights or counts, counts, data.seed) if isinstance(data, Mix) else None
        self._indexes = [
            self._index(source_number, source.seed) for source_number, source in enumerate(self._sources)
        ]

    def __len__(self) -> int:
        return self._length

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, len(self), "the run's data")
        requests = self._requests(range(first, last + 1))
        in_parallel(RemoteFile.check, list({request.file for request in requests}))
        tokens = np.empty((last - first + 1, self._seq_len), np.int32)
        for request, samples in zip(requests, in_parallel(self._download, requests), strict=True):
            tokens[request.rows] = samples
        return Batch(tokens)

    def _index(self, source_number: int, seed: bytes | None) -> FileIndex:
        width, sizes = (
            self._sources[source_number].width,
            [file.size() for file in self._files[source_number]],
        )
        return FileIndex(sizes, self._seq_len * width, margin=width, seed=seed)

    def _requests(self, samples: Iterable[int]) -> list[_RangeRequest]:
        entries = (self._mix.locate(sample) if self._mix else (0, sample) for sample in samples)
        locations = (
            (source_number, *self._indexes[source_number].locate(index), row)
            for row, (source_number, index) in enumerate(entries)
        )
        requests: list[_RangeRequest] = []
        for source_number, number, offset, row in sorted(locations):
            file, width = self._files[source_number][number], self._sources[source_number].width
            end, last = offset + self._seq_len * width, requests[-1] if requests else None
            if last and last.file is file and last.span.stop == offset and len(last.span) < _REQUEST_BYTES:
                last.span = range(last.span.start, end)
                last.rows.append(row)
            else:
                requests.append(_RangeRequest(file, width, range(offset, end), [row]))
        return requests

    def _download(self, request: _RangeRequest) -> NDArray[np.int32]:
        content = request.file.read(request.span)
        tokens = decode_tokens(content, request.width, self._vocab_size, request.file.name)
        return tokens.reshape(-1, self._seq_len)


def open_http(source: Source, seq_len: int, vocab_size: int, hosts: Hosts) -> HttpTokens:
    return HttpTokens(source, seq_len, vocab_size, WebClient(hosts))


def open_mix(address: str, seq_len: int, vocab_size: int, hosts: Hosts) -> HttpTokens:
    web, url = WebClient(hosts), parse_url(address)
    return HttpTokens(parse_mix(web.document(url, MAX_MIX_BYTES), redacted(url)), seq_len, vocab_size, web)


def _find_files(sources: Sequence[Source], web: WebClient) -> list[list[RemoteFile]]:
    """Each source's files, with their sizes. At least one file of each source is checked to be readable."""
    found: list[list[RemoteFile]] = []
    for source in sources:
        found.append(files_at(source.location, web, limit=MAX_FILES - sum(map(len, found))))
    in_parallel(RemoteFile.check, [files[0] for files in found if files])
    in_parallel(RemoteFile.size, [file for files in found for file in files])
    return found
