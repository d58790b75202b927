"""Uploading a model's folder to Google Cloud Storage: the files first, and their manifest last."""

import io
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainer.models.gcs import MANIFEST, Manifest, Place, StoredFile, is_same
from trainer.models.transfer import Counter, Progress

_CHUNK_BYTES = 32 << 20  # held in memory, and sent again after a break


def check_access(bucket: str, prefix: str | None) -> None:
    """That we may read and create objects there. None is made: the upload is only begun. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("write to"):
        probe = "chain-client-access-check"
        place.find(probe)
        place.bucket.blob(place.prefix + probe).create_resumable_upload_session(size=1, retry=place.retry)


def upload(
    bucket: str, prefix: str, folder: Path, metadata: Mapping[str, object], progress: Progress
) -> None:
    """Files that are there already, from an earlier attempt or another client, are not sent. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("write to"):
        paths = sorted(folder.iterdir())
        counter = Counter({path.name: path.stat().st_size for path in paths}, progress)
        files = [_store(place, path, counter) for path in paths]
        if (present := place.manifest()) is None or present.files != files:
            timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            text = Manifest(metadata={"timestamp": timestamp, **metadata}, files=files).model_dump_json(
                indent=2
            )
            manifest = place.bucket.blob(place.prefix + MANIFEST)
            manifest.upload_from_string(text, "application/json", retry=place.retry)
    counter.finish()


class _Reader(io.BufferedReader):
    def __init__(self, path: Path, reached: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self._reached = reached

    def read(self, size: int | None = -1) -> bytes:
        self._reached(self.tell())
        return super().read(size)


def _store(place: Place, path: Path, counter: Counter) -> StoredFile:
    size, stored = path.stat().st_size, place.find(path.name)
    if stored is None or not is_same(path, stored):
        stored = _send(place, path, stored.generation if stored else 0, counter)
    counter.reach(path.name, size)
    return StoredFile(filename=path.name, generation=stored.generation, size_bytes=size)


def _send(place: Place, path: Path, replaced: int, counter: Counter) -> Any:
    from google.api_core.exceptions import PreconditionFailed

    blob = place.bucket.blob(place.prefix + path.name, chunk_size=_CHUNK_BYTES)
    with _Reader(path, lambda position: counter.reach(path.name, position)) as file:
        try:
            # Never over another client's copy, whose generation its manifest may hold by now.
            blob.upload_from_file(
                file,
                size=path.stat().st_size,
                checksum="crc32c",
                if_generation_match=replaced,
                retry=place.retry,
            )
        except PreconditionFailed:
            if (blob := place.find(path.name)) is None or not is_same(path, blob):
                raise
    return blob
