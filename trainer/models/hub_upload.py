"""Uploading a model's folder to the Hugging Face hub, as one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors

from trainer.errors import TrainerError
from trainer.models.source import configure_hub
from trainer.models.transfer import Counter, Progress

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_access(repo_id: str) -> None:
    """That the repository exists, and the token may write to it. Blocks."""
    with _explained(repo_id):
        HfApi().auth_check(repo_id, write=True)


def upload(repo_id: str, folder: Path, title: str, progress: Progress) -> str:
    """Returns the commit's id. Until then the repository is as it was. Blocks."""
    api = HfApi()
    with _explained(repo_id):
        sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
        counter, parent = Counter(sizes, progress), api.model_info(repo_id).sha
        # Weights that were sharded otherwise would be loaded in place of ours.
        stale = [
            name for name in _sizes(api, repo_id, parent) if _WEIGHTS.fullmatch(name) and name not in sizes
        ]
        additions = [CommitOperationAdd(name, folder / name) for name in sizes]
        # One at a time: for several the library starts threads that would hold up the process's exit.
        for addition, name in zip(additions, sizes, strict=True):
            counter.reach(name, 0)
            configure_hub()
            api.preupload_lfs_files(repo_id, [addition])
            counter.reach(name, sizes[name])
        # The library leaves out files that have not changed, which is right only if nobody commits first.
        commit = api.create_commit(
            repo_id,
            [*additions, *map(CommitOperationDelete, stale)],
            commit_message=title,
            parent_commit=parent,
        ).oid
        stored = _sizes(api, repo_id, commit)
    if missing := [name for name, size in sizes.items() if stored.get(name) != size]:
        raise TrainerError(f"the hub's {repo_id!r} did not take {missing[0]}: check its .gitignore")
    counter.finish()
    return commit


def _sizes(api: HfApi, repo_id: str, revision: str | None) -> dict[str, int]:
    tree = api.list_repo_tree(repo_id, revision=revision)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    configure_hub()
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the hub's HTTP library, and so its errors, vary by version
        raise TrainerError(f"cannot write to {repo_id!r} on the hub: {_remedy(error)}") from None


def _remedy(error: BaseException) -> str:
    """Never the library's own words, which can hold a token or a signed URL."""
    match error:
        case RuntimeError(__cause__=Exception() as cause):
            return _remedy(cause)
        case errors.RepositoryNotFoundError():
            return "it does not exist, or the token cannot see it; create it there, and check HF_TOKEN"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return "the token may not, or the storage is used up; set HF_TOKEN to one with write access"
        case errors.HfHubHTTPError() if error.response.status_code == 412:
            return "someone else committed meanwhile"
        case errors.HfHubHTTPError():
            return f"it answered with status {error.response.status_code}"
        case UnicodeError():
            return "HF_TOKEN has characters that no token has, so copy it again"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, so unset it"
        case OSError(strerror=str(reason)):
            return reason
    return f"the transfer failed ({type(error).__name__}), so check the network"
