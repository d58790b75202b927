"""Uploading a model's folder to the Hugging Face hub, as one commit."""

import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile

from trainer.errors import TrainerError
from trainer.hub import configure_hub, hub_access
from trainer.models.transfer import Progress, ProgressCounter

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_access(repo_id: str) -> None:
    """Checks that the repository exists, and that the token may write to it. Blocks."""
    with hub_access(f"write to {repo_id!r} on the hub", writing=True):
        HfApi().auth_check(repo_id, write=True)


def upload(repo_id: str, folder: Path, title: str, progress: Progress) -> str:
    """Returns the commit's id. A failure leaves the repository unchanged. Blocks."""
    api = HfApi()
    with hub_access(f"write to {repo_id!r} on the hub", writing=True):
        sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
        counter, parent = ProgressCounter(sizes, progress), api.model_info(repo_id).sha
        # Older weight files that are sharded differently would be loaded instead of the new ones.
        stale = [
            name for name in _sizes(api, repo_id, parent) if _WEIGHTS.fullmatch(name) and name not in sizes
        ]
        additions = [CommitOperationAdd(name, folder / name) for name in sizes]
        # One at a time: for several the library starts threads that would delay the process's exit.
        for addition, name in zip(additions, sizes, strict=True):
            counter.update(name, 0)
            configure_hub()  # the library replaces its session after a connection error
            api.preupload_lfs_files(repo_id, [addition])
            counter.update(name, sizes[name])
        # The library skips unchanged files, which is correct only if nobody else commits first.
        commit = api.create_commit(
            repo_id,
            [*additions, *map(CommitOperationDelete, stale)],
            commit_message=title,
            parent_commit=parent,
        ).oid
        stored = _sizes(api, repo_id, commit)
    if missing := [name for name, size in sizes.items() if stored.get(name) != size]:
        raise TrainerError(f"{repo_id!r} on the hub did not store {missing[0]}: check its .gitignore")
    counter.finish()
    return commit


def _sizes(api: HfApi, repo_id: str, revision: str | None) -> dict[str, int]:
    tree = api.list_repo_tree(repo_id, revision=revision)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
