"""Models from the Hugging Face hub, through its cache. Code and pickles are never downloaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from trainer.errors import TrainerError
from trainer.models.folder import COMPANIONS, CONFIG, INDEX, WEIGHTS, shard_names
from trainer.parallelism.table import TABLE_NAME

_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


def fetch_config(repo_id: str, revision: str | None = None) -> Path:
    """The model's config.json, with the planner's table beside it if there is one. Blocks."""
    with _explained(repo_id, revision):
        config = Path(hf_hub_download(repo_id, CONFIG, revision=revision))
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
            hf_hub_download(repo_id, TABLE_NAME, revision=config.parent.name)
        return config


def fetch_model(repo_id: str, revision: str | None = None) -> Path:
    """A folder with the model's config, weights and tokenizer. Blocks."""
    with _explained(repo_id, revision):
        wanted = [CONFIG, WEIGHTS, INDEX, TABLE_NAME, *COMPANIONS]
        folder = Path(snapshot_download(repo_id, revision=revision, allow_patterns=wanted))
        if not (folder / WEIGHTS).exists():
            if not (folder / INDEX).exists():
                raise TrainerError(f"the model {repo_id!r} has no {WEIGHTS}: only safetensors are loaded")
            # The folder is named for its commit, so a branch that moves meanwhile cannot mix two versions.
            shards = [escape(name) for name in shard_names(folder / INDEX)]
            snapshot_download(repo_id, revision=folder.name, allow_patterns=shards)
        return folder


@contextmanager
def _explained(repo_id: str, revision: str | None) -> Iterator[None]:
    # The hub's cache makes a path of the revision.
    if revision is not None and not _REVISION.fullmatch(revision):
        raise TrainerError(
            f"the revision {revision!r} is not a branch, tag or commit: check the run's checkpoint"
        )
    disable_progress_bars()
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:  # noqa: BLE001 - the hub's HTTP library, and so its errors, vary by version
        model = repr(repo_id) if revision is None else f"{repo_id!r} at revision {revision!r}"
        raise TrainerError(f"cannot fetch the model {model}: {_remedy(error)}") from None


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
        case errors.LocalEntryNotFoundError():
            return "the hub cannot be reached and it is not cached, so check the network and HF_HUB_OFFLINE"
        case errors.EntryNotFoundError():
            return f"it has no {CONFIG}, so it is not in transformers' format"
        case OSError(strerror=str(reason)):
            return f"{reason}; check the disk under HF_HOME"
    return f"the download failed ({type(error).__name__}), so try again"
