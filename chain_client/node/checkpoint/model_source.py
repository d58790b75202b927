"""The files of the model that the chain names. The functions may download them, and so block."""

from functools import partial
from pathlib import Path

from chain_client.concurrency import in_daemon_thread
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.access_policy import AccessPolicy
from chain_client.node.checkpoint.progress import reporting
from chain_client.node.settings import Settings
from chain_client.protocol.model import LLM, GcsRepo, HubCheckpoint, P2PCheckpoint
from trainer.models import gcs_download, hub_download
from trainer.models.folder import CONFIG, read_config
from trainer.models.transfer import Progress, no_progress


class ModelDownloader:
    """The node's `ModelSource`."""

    def __init__(self, settings: Settings, report: events.Report) -> None:
        self._policy, self._concurrency, self._report = settings.policy, settings.hub_downloads, report

    async def config(self, llm: LLM) -> Path:
        return await in_daemon_thread(model_config, llm, self._policy)

    async def download(self, llm: LLM) -> Path:
        progress = reporting("model download", self._report)
        download = partial(model_folder, hub_downloads=self._concurrency, progress=progress)
        return await in_daemon_thread(download, llm, self._policy)

    async def side_file(self, llm: LLM, name: str) -> Path | None:
        return await in_daemon_thread(side_file, llm, self._policy, name)


def model_config(llm: LLM, policy: AccessPolicy) -> Path:
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_config(place.bucket, place.prefix)
    folder = policy.model_folder(place)
    return folder / CONFIG if folder else hub_download.fetch_config(place.repo_id, place.revision)


def model_folder(
    llm: LLM,
    policy: AccessPolicy,
    *,
    hub_downloads: int = hub_download.CONCURRENT_DOWNLOADS,
    progress: Progress = no_progress,
) -> Path:
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_model(place.bucket, place.prefix, progress=progress)
    return policy.model_folder(place) or hub_download.fetch_model(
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
        hub_download.check_model(place.repo_id, place.revision)


def side_file(llm: LLM, policy: AccessPolicy, name: str) -> Path | None:
    """A small file beside the model, if there is one."""
    if isinstance(place := _place(llm), GcsRepo):
        return gcs_download.fetch_side_file(place.bucket, place.prefix, name)
    if folder := policy.model_folder(place):
        return folder / name if (folder / name).is_file() else None
    return hub_download.fetch_side_file(place.repo_id, place.revision, name)


def _place(llm: LLM) -> HubCheckpoint | P2PCheckpoint | GcsRepo:
    if not isinstance(llm.checkpoint, HubCheckpoint | P2PCheckpoint | GcsRepo):
        raise UserError(
            f"the run's checkpoint is {llm.checkpoint.variant}, which this client cannot load; "
            "ask its owner for a Hub or Gcs one"
        )
    return llm.checkpoint
