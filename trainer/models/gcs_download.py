"""Models from Google Cloud Storage, through a cache whose folders appear whole or not at all."""

import fcntl
import io
import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import platformdirs
from safetensors import SafetensorError, safe_open

from trainer.errors import TrainerError
from trainer.models.folder import (
    COMPANIONS,
    CONFIG,
    INDEX,
    MAX_SIDE_FILE_BYTES,
    WEIGHTS,
    read_config,
    shard_names,
)
from trainer.models.gcs import Place, is_same
from trainer.models.transfer import Counter, Progress, no_progress, require_room
from trainer.parallelism.table import TABLE_NAME

Generations = dict[str, int]  # by file name

_SHARD = re.compile(r"\w[\w.-]{0,99}\.safetensors", re.ASCII)
_MAX_LISTED = 10_000
_ATTEMPTS = 4  # in a row that bring nothing
_PAUSE_SECONDS = 1.0


def fetch_config(bucket: str, prefix: str | None) -> Path:
    """The model's config.json, with the planner's table beside it if there is one. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("fetch the model in"):
        return _fetch(place, _only(_model_files(place), [CONFIG, TABLE_NAME])) / CONFIG


def fetch_side_file(bucket: str, prefix: str | None, name: str) -> Path | None:
    """None if the model has no such file. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("fetch the model in"):
        wanted = _only(_model_files(place), [name])
        return _fetch(place, wanted) / name if wanted else None


def fetch_model(bucket: str, prefix: str | None, *, progress: Progress = no_progress) -> Path:
    """A folder with the model's config, weights and tokenizer. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("fetch the model in"):
        return _fetch(place, _wanted(place), progress)


def check_model(bucket: str, prefix: str | None) -> None:
    """Refuses a model that cannot be trained or lacks its weights, and fetches none of them. Blocks."""
    place = Place(bucket, prefix)
    with place.explained("fetch the model in"):
        _wanted(place)


def _wanted(place: Place) -> Generations:
    files = _model_files(place)
    read_config(_fetch(place, _only(files, [CONFIG])))
    if WEIGHTS in files:
        weights = [WEIGHTS]
    elif INDEX in files:
        weights = [INDEX, *shard_names(_fetch(place, _only(files, [INDEX])) / INDEX)]
    else:
        weights = [name for name in files if _SHARD.fullmatch(name)] or [WEIGHTS]
    if absent := [name for name in weights if name not in files]:
        raise TrainerError(f"the model in {place.name} has no {absent[0]!r}: only safetensors are loaded")
    return _only(files, [CONFIG, TABLE_NAME, *COMPANIONS, *weights])


def _model_files(place: Place) -> Generations:
    manifest = place.manifest()
    files = {file.filename: file.generation for file in manifest.files} if manifest else {}
    if CONFIG not in files:  # Psyche's manifests name the weights alone
        listing = place.bucket.list_blobs(
            prefix=place.prefix, delimiter="/", max_results=_MAX_LISTED, retry=place.retry
        )
        listed = {found.name.removeprefix(place.prefix): found.generation for found in listing}
        if manifest:  # any other weights are of another step
            listed = {name: g for name, g in listed.items() if name != INDEX and not _SHARD.fullmatch(name)}
        files = listed | files
    if CONFIG not in files:
        raise TrainerError(f"{place.name} has no {CONFIG}: name a model in transformers' format")
    return files


def _only(files: Generations, names: Collection[str]) -> Generations:
    return {name: files[name] for name in sorted(files) if name in names}


def _fetch(place: Place, files: Generations, progress: Progress = no_progress) -> Path:
    """A generation never changes, so neither does the folder that is named for these."""
    cache = platformdirs.user_cache_path("chain-client") / "gcs"
    folder = cache / sha256(json.dumps([place.name, files]).encode()).hexdigest()[:32]
    partial = folder.with_suffix(".partial")
    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # clients on one machine share the cache
        if folder.exists():
            return folder
        objects = {name: _find(place, name, generation) for name, generation in files.items()}
        sizes = {name: found.size for name, found in objects.items()}
        partial.mkdir(exist_ok=True)
        here = sum(path.stat().st_size for path in partial.iterdir())
        require_room(cache, sum(sizes.values()) - here, "XDG_CACHE_HOME")
        counter = Counter(sizes, progress)
        for name, found in objects.items():
            _download(found, partial / name, counter)
        _index_shards(partial, objects)
        partial.rename(folder)
    counter.finish()
    return folder


def _find(place: Place, name: str, generation: int) -> Any:
    if (found := place.find(name, generation)) is None:
        raise TrainerError(
            f"{name!r} in {place.name} was replaced or removed since its manifest was written: "
            "try again when the upload has ended"
        )
    if found.size > MAX_SIDE_FILE_BYTES and not name.endswith(".safetensors"):
        raise TrainerError(
            f"{name!r} in {place.name} is over {MAX_SIDE_FILE_BYTES >> 20} MiB: use another copy"
        )
    if found.content_encoding == "gzip":
        raise TrainerError(f"{name!r} in {place.name} is stored compressed: upload it as it is")
    return found


class _Appender(io.BufferedWriter):
    def __init__(self, path: Path, reached: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._reached = reached

    def write(self, data: Any) -> int:
        written = super().write(data)
        self._reached(self.tell())
        return written


def _download(found: Any, path: Path, counter: Counter) -> None:
    """Goes on from what an earlier attempt left, and starts over if the sum of it is wrong."""
    from google.api_core.exceptions import ServerError, TooManyRequests
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    def reached(position: int) -> None:
        if position > found.size:
            raise TrainerError(f"{path.name!r} is longer than the bucket said: try again")
        counter.reach(path.name, position)

    path.touch()
    furthest = failures = 0
    while True:
        try:
            with _Appender(path, reached) as file:
                if file.tell() < found.size:
                    found.download_to_file(
                        file, start=file.tell(), raw_download=True, checksum=None, retry=None
                    )
            if is_same(path, found):
                return counter.reach(path.name, found.size)
            path.write_bytes(b"")
            failure: Exception = TrainerError(f"{path.name!r} keeps arriving damaged: check the network")
        except (RequestException, HTTPError, ServerError, TooManyRequests) as error:
            failure = error
        failures = 0 if path.stat().st_size > furthest else failures + 1
        furthest = max(furthest, path.stat().st_size)
        if failures == _ATTEMPTS:
            raise failure
        time.sleep(_PAUSE_SECONDS * failures)


def _index_shards(folder: Path, files: Mapping[str, object]) -> None:
    """Psyche uploads shards without their index."""
    shards = [name for name in files if name.endswith(".safetensors")]
    if not shards or WEIGHTS in files or INDEX in files:
        return
    weight_map: dict[str, str] = {}
    for name in shards:
        try:
            with safe_open(folder / name, framework="numpy") as stored:
                weight_map |= dict.fromkeys(stored.keys(), name)
        except SafetensorError:
            raise TrainerError(f"{name!r} in the bucket is not a safetensors file: upload it again") from None
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, sort_keys=True))
