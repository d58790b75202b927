"""Models from the Hugging Face hub, through its cache. Code and pickles are never downloaded."""

from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from trainer.errors import TrainerError
from trainer.hub import hub_access, is_absent, list_files, resolve_commit
from trainer.models.folder import (
    COMPANIONS,
    CONFIG,
    CONVERT_TORCHTITAN,
    INDEX,
    MAX_SIDE_FILE_BYTES,
    TABLE_NAME,
    WEIGHTS,
    read_config,
    shard_names,
)
from trainer.models.transfer import Progress, ProgressCounter, no_progress, require_free_space
from trainer.threads import in_parallel

CONCURRENT_DOWNLOADS = 3
_IF_TORCHTITAN = f"if torchtitan saved it, {CONVERT_TORCHTITAN}"


def fetch_config(repo_id: str, revision: str | None = None) -> Path:
    """The model's config.json, with the planner's table beside it if there is one. Blocks."""
    with _downloading(repo_id, revision):
        config = _fetch_config(repo_id, revision)
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
            _fetch_small(repo_id, config.parent.name, TABLE_NAME)
        return config


def fetch_side_file(repo_id: str, revision: str | None, name: str) -> Path | None:
    """None if the model has no such file. Blocks."""
    with _downloading(repo_id, revision):
        return _fetch_if_present(repo_id, resolve_commit(repo_id, revision), name)


def fetch_model(
    repo_id: str,
    revision: str | None = None,
    *,
    concurrency: int = CONCURRENT_DOWNLOADS,
    progress: Progress = no_progress,
) -> Path:
    """A folder with the model's config, weights and tokenizer. Blocks."""
    with _downloading(repo_id, revision):
        folder, missing = _all_but_weights(repo_id, revision, concurrency)
        counter = ProgressCounter(missing, progress)

        def fetch(name: str) -> None:
            class ProgressHook(tqdm):
                received = 0

                def update(self, n: float | None = 1) -> None:
                    self.received += int(n or 0)
                    counter.update(name, self.received)

            hf_hub_download(repo_id, name, revision=folder.name, tqdm_class=ProgressHook)

        in_parallel(fetch, missing, concurrency)
        counter.finish()
        return folder


def check_model(repo_id: str, revision: str | None = None) -> None:
    """Makes the checks of `fetch_model`, without downloading the weights. Blocks."""
    with _downloading(repo_id, revision):
        _all_but_weights(repo_id, revision, CONCURRENT_DOWNLOADS)


def _downloading(repo_id: str, revision: str | None) -> AbstractContextManager[None]:
    return hub_access(f"download the model {repo_id!r}" + (f" at revision {revision!r}" if revision else ""))


def _fetch_config(repo_id: str, revision: str | None) -> Path:
    """The file's folder is named for the commit."""
    if config := _fetch_if_present(repo_id, resolve_commit(repo_id, revision), CONFIG):
        return config
    raise TrainerError(f"the model {repo_id!r} has no {CONFIG}: {_IF_TORCHTITAN}")


def _fetch_if_present(repo_id: str, commit: str, name: str) -> Path | None:
    if try_to_load_from_cache(repo_id, name, revision=commit) is _CACHED_NO_EXIST:
        return None
    try:
        return _fetch_small(repo_id, commit, name)
    except errors.EntryNotFoundError as error:
        if is_absent(error):
            return None
        raise


def _fetch_small(repo_id: str, commit: str, name: str) -> Path:
    class SizeCheck(tqdm):
        def __init__(self, total: int | None = None, **options: object) -> None:
            super().__init__(total=total, **options)  # type: ignore[no-untyped-call]
            if (total or 0) > MAX_SIDE_FILE_BYTES:
                raise TrainerError(
                    f"{name} of {repo_id!r} is over {MAX_SIDE_FILE_BYTES >> 20} MiB: use another model"
                )

    return Path(hf_hub_download(repo_id, name, revision=commit, tqdm_class=SizeCheck))


def _all_but_weights(repo_id: str, revision: str | None, concurrency: int) -> tuple[Path, dict[str, int]]:
    """The model's folder, and the sizes of the weight files that are not yet in it."""
    folder = _fetch_config(repo_id, revision).parent
    read_config(folder)
    listed = list_files(repo_id, commit := folder.name)
    if not listed & {WEIGHTS, INDEX}:
        raise TrainerError(
            f"the model {repo_id!r} has no {WEIGHTS}: only safetensors are loaded; {_IF_TORCHTITAN}"
        )
    side_files = listed & {INDEX, TABLE_NAME, *COMPANIONS}
    in_parallel(partial(_fetch_small, repo_id, commit), side_files, concurrency)
    names = [WEIGHTS] if WEIGHTS in listed else shard_names(folder / INDEX)
    found = [
        hf_hub_download(repo_id, name, revision=commit, dry_run=True)
        for name in names
        if not (folder / name).exists()
    ]
    sizes = {file.filename: file.file_size or 0 for file in found}
    require_free_space(folder, sum(file.file_size or 0 for file in found if not file.is_cached), "HF_HOME")
    return folder, sizes
