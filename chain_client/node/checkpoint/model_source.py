"""The files of the checkpoint that the chain names. They may be downloaded, so all of this blocks."""

from pathlib import Path

from chain_client.errors import UserError
from chain_client.node.access import AccessPolicy
from chain_client.protocol.model import LLM, GcsRepo, HubCheckpoint, P2PCheckpoint
from trainer.models import gcs_download, source
from trainer.models.folder import CONFIG, read_config
from trainer.models.transfer import Progress, no_progress


def model_config(llm: LLM, policy: AccessPolicy) -> Path:
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_config(place.bucket, place.prefix)
    folder = policy.model_folder(place)
    return folder / CONFIG if folder else source.fetch_config(place.repo_id, place.revision)


def model_folder(
    llm: LLM,
    policy: AccessPolicy,
    *,
    hub_downloads: int = source.CONCURRENT_DOWNLOADS,
    progress: Progress = no_progress,
) -> Path:
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_model(place.bucket, place.prefix, progress=progress)
    return policy.model_folder(place) or source.fetch_model(
        place.repo_id, place.revision, concurrency=hub_downloads, progress=progress
    )


def check_model(llm: LLM, policy: AccessPolicy) -> None:
    """Refuses what loading would, as far as that shows without a download of weights. Imports torch."""
    from trainer.models.build import check_length, meta_model
    from trainer.models.weights import find_weights

    shapes = meta_model(read_config(model_config(llm, policy).parent))
    check_length(shapes, llm.max_seq_len)
    if isinstance(place := _place(llm), GcsRepo):
        gcs_download.check_model(place.bucket, place.prefix)
    elif folder := policy.model_folder(place):
        find_weights(folder, shapes)
    else:
        source.check_model(place.repo_id, place.revision)


def side_file(llm: LLM, policy: AccessPolicy, name: str) -> Path | None:
    """A small file beside the model, if there is one."""
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_side_file(place.bucket, place.prefix, name)
    if folder := policy.model_folder(place):
        return folder / name if (folder / name).is_file() else None
    return source.fetch_side_file(place.repo_id, place.revision, name)


def _place(llm: LLM) -> HubCheckpoint | P2PCheckpoint | GcsRepo:
    if not isinstance(llm.checkpoint, HubCheckpoint | P2PCheckpoint | GcsRepo):
        raise UserError(
            f"the run's checkpoint is {llm.checkpoint.variant}, which this client cannot load; "
            "ask its owner for a Hub or Gcs one"
        )
    return llm.checkpoint
