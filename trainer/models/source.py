"""Models from the Hugging Face hub, through its cache. Code and pickles are never downloaded."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    _CACHED_NO_EXIST,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from trainer.errors import TrainerError
from trainer.models.folder import (
    COMPANIONS,
    CONFIG,
    CONVERT_TORCHTITAN,
    INDEX,
    MAX_SIDE_FILE_BYTES,
    WEIGHTS,
    read_config,
    shard_names,
)
from trainer.models.transfer import Counter, Progress, no_progress, require_room
from trainer.parallelism.table import TABLE_NAME
from trainer.threads import in_parallel

CONCURRENT_DOWNLOADS = 3
_SILENCE_SECONDS = 300.0  # after which a request has failed; the library would wait for ever
_IF_TORCHTITAN = f"if torchtitan saved it, {CONVERT_TORCHTITAN}"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


def fetch_config(repo_id: str, revision: str | None = None) -> Path:
    """The model's config.json, with the planner's table beside it if there is one. Blocks."""
    with _explained(repo_id, revision):
        config = _fetch_small(repo_id, commit := _commit_of(repo_id, revision), CONFIG)
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
            _fetch_small(repo_id, commit, TABLE_NAME)
        return config


def fetch_side_file(repo_id: str, revision: str | None, name: str) -> Path | None:
    """None if the model has no such file. Blocks."""
    with _explained(repo_id, revision):
        commit = _commit_of(repo_id, revision)
        if try_to_load_from_cache(repo_id, name, revision=commit) is _CACHED_NO_EXIST:
            return None
        try:
            return _fetch_small(repo_id, commit, name)
        except errors.EntryNotFoundError as error:
            if _is_absent(error):
                return None
            raise


def fetch_model(
    repo_id: str,
    revision: str | None = None,
    *,
    concurrency: int = CONCURRENT_DOWNLOADS,
    progress: Progress = no_progress,
) -> Path:
    """A folder with the model's config, weights and tokenizer. Blocks."""
    with _explained(repo_id, revision):
        folder, lacking = _all_but_weights(repo_id, revision, concurrency)
        counter = Counter(lacking, progress)

        def fetch(name: str) -> None:
            class Watch(tqdm):
                received = 0

                def update(self, n: float | None = 1) -> None:
                    self.received += int(n or 0)
                    counter.reach(name, self.received)

            hf_hub_download(repo_id, name, revision=folder.name, tqdm_class=Watch)

        in_parallel(fetch, lacking, concurrency)
        counter.finish()
        return folder


def check_model(repo_id: str, revision: str | None = None) -> None:
    """Refuses what `fetch_model` would before it fetched any weights. Blocks."""
    with _explained(repo_id, revision):
        _all_but_weights(repo_id, revision, CONCURRENT_DOWNLOADS)


def configure_hub() -> None:
    """No bars, no endless waits, and no warnings, which would show the signed URLs of transfers."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    get_session().timeout = _SILENCE_SECONDS


def _commit_of(repo_id: str, revision: str | None) -> str:
    """Files are asked for by commit, so that a branch that moves meanwhile cannot mix two versions."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    return Path(snapshot_download(repo_id, revision=revision, allow_patterns=[])).name


def _fetch_small(repo_id: str, commit: str, name: str) -> Path:
    class Limit(tqdm):
        def __init__(self, total: int | None = None, **options: object) -> None:
            super().__init__(total=total, **options)  # type: ignore[no-untyped-call]
            if (total or 0) > MAX_SIDE_FILE_BYTES:
                raise TrainerError(
                    f"{name} of {repo_id!r} is over {MAX_SIDE_FILE_BYTES >> 20} MiB: use another model"
                )

    return Path(hf_hub_download(repo_id, name, revision=commit, tqdm_class=Limit))


def _all_but_weights(repo_id: str, revision: str | None, concurrency: int) -> tuple[Path, dict[str, int]]:
    """The model's folder, and the sizes of the weights that it still lacks."""
    folder = _fetch_small(repo_id, commit := _commit_of(repo_id, revision), CONFIG).parent
    read_config(folder)
    listed = _file_names(repo_id, folder)
    if not listed & {WEIGHTS, INDEX}:
        raise TrainerError(
            f"the model {repo_id!r} has no {WEIGHTS}: only safetensors are loaded; {_IF_TORCHTITAN}"
        )
    in_parallel(
        partial(_fetch_small, repo_id, commit), listed & {INDEX, TABLE_NAME, *COMPANIONS}, concurrency
    )
    names = [WEIGHTS] if WEIGHTS in listed else shard_names(folder / INDEX)
    found = [
        hf_hub_download(repo_id, name, revision=commit, dry_run=True)
        for name in names
        if not (folder / name).exists()
    ]
    sizes = {file.filename: file.file_size or 0 for file in found}
    require_room(folder, sum(file.file_size or 0 for file in found if not file.is_cached), "HF_HOME")
    return folder, sizes


def _file_names(repo_id: str, folder: Path) -> set[str]:
    """A tokenizer that is out of reach must not pass for absent, or clients' snapshots would differ."""
    snapshot_download(repo_id, revision=folder.name, allow_patterns=[])  # caches the listing, if it can
    try:
        return {file.path for file in get_cached_repo_tree(repo_id, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        if is_offline_mode():  # transformers fills the cache without one
            return {file.name for file in folder.iterdir()}
        raise errors.LocalEntryNotFoundError("no listing") from None


@contextmanager
def _explained(repo_id: str, revision: str | None) -> Iterator[None]:
    # The hub's cache makes a path of the revision.
    if revision is not None and not _REVISION.fullmatch(revision):
        raise TrainerError(
            f"the revision {revision!r} is not a branch, tag or commit: check the run's checkpoint"
        )
    configure_hub()
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:  # noqa: BLE001 - the hub's HTTP library, and so its errors, vary by version
        model = repr(repo_id) if revision is None else f"{repo_id!r} at revision {revision!r}"
        raise TrainerError(f"cannot fetch the model {model}: {_remedy(error)}") from None


def _is_absent(error: errors.EntryNotFoundError) -> bool:
    """As opposed to out of reach, which is what the library makes of a mirror's bare 404."""
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    return isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == 404


def _remedy(error: Exception) -> str:
    match error:
        case errors.HFValidationError():
            return "a name on the Hugging Face hub looks like owner/model"
        case errors.GatedRepoError():
            return "it is gated, so accept its terms on the hub and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model; if it is private, set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "it has no such revision, so check the run's checkpoint"
        case errors.EntryNotFoundError() if not _is_absent(error):
            return "the hub cannot be reached and it is not cached, so check the network and HF_HUB_OFFLINE"
        case errors.EntryNotFoundError():
            return f"it has no {CONFIG} or lacks a shard; {_IF_TORCHTITAN}"
        case OSError(strerror=str(reason)):
            return f"{reason}; check the disk under HF_HOME"
    return f"the download failed ({type(error).__name__}), so try again"
