"""The flags that say where checkpoints are uploaded, and how models are downloaded."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from chain_client.chain.programs.coordinator.run import NAME_BYTES, check_text
from chain_client.chain.rpc.endpoint import unquoted
from chain_client.cli.common.options import OptionGroup, panel
from chain_client.errors import UserError

if TYPE_CHECKING:
    from chain_client.node.upload_backends import UploadBackend

_REPO = re.compile(r"\w([\w.-]*\w)?/\w([\w.-]*\w)?", re.ASCII)

_option = panel("Checkpoints")

HubDownloads = Annotated[
    int, _option("Parallel downloads from Hugging Face.", "HUB_MAX_CONCURRENT_DOWNLOADS", min=1, max=64)
]


@dataclass(frozen=True)
class UploadOptions(OptionGroup):
    hub_repo: Annotated[
        str | None, _option("Upload checkpoints to this Hugging Face OWNER/NAME. Needs HF_TOKEN.", "HUB_REPO")
    ] = None
    gcs_bucket: Annotated[
        str | None, _option("Upload to this GCS bucket. Needs GOOGLE_APPLICATION_CREDENTIALS.", "GCS_BUCKET")
    ] = None
    gcs_prefix: Annotated[str | None, _option("The folder in the GCS bucket.", "GCS_PREFIX")] = None
    hub_max_concurrent_downloads: HubDownloads = 3

    def target(self) -> "UploadBackend | None":
        """Runs the checks that need no network."""
        repo, bucket, prefix = (
            unquoted(text or "") for text in (self.hub_repo, self.gcs_bucket, self.gcs_prefix)
        )
        if repo and bucket:
            raise UserError("checkpoints go to one place; give --hub-repo or --gcs-bucket, not both")
        if prefix and not bucket:
            raise UserError("--gcs-prefix needs --gcs-bucket; give both, or neither")
        return _hub(repo) if repo else _gcs(bucket, prefix.strip("/")) if bucket else None


def _hub(repo: str) -> "UploadBackend":
    from huggingface_hub import get_token

    from chain_client.node.upload_backends import HubBackend

    # The text is not repeated: it may be the token, pasted by mistake.
    if not _REPO.fullmatch(repo) or "--" in repo or ".." in repo or repo.endswith(".git"):
        raise UserError("--hub-repo is not a repository's name; give it as owner/model")
    check_text("--hub-repo", repo, NAME_BYTES)
    if not get_token():
        raise UserError("--hub-repo needs a token with write access; set HF_TOKEN, or run `hf auth login`")
    return HubBackend(repo)


def _gcs(bucket: str, prefix: str) -> "UploadBackend":
    from chain_client.node.upload_backends import LONGEST_PREFIX, GcsBackend
    from trainer.models import gcs

    if not gcs.BUCKET_NAME.fullmatch(bucket):
        raise UserError(
            "--gcs-bucket is not a bucket's name; give it without gs://, and a folder as --gcs-prefix"
        )
    check_text("--gcs-bucket", bucket, NAME_BYTES)
    if not prefix.isprintable() or (prefix and {"", ".", ".."} & {*prefix.split("/")}):
        raise UserError("--gcs-prefix is not a folder's name; give one such as runs/my-run")
    if (size := len(prefix.encode())) > LONGEST_PREFIX:
        raise UserError(
            f"--gcs-prefix has {size} bytes, and the chain has room for {LONGEST_PREFIX}; shorten it"
        )
    gcs.require_library()
    if not (os.environ.get(gcs.CREDENTIALS) or os.environ.get("STORAGE_EMULATOR_HOST")):
        raise UserError(
            f"--gcs-bucket needs an account that may write; set {gcs.CREDENTIALS} to its key file"
        )
    return GcsBackend(bucket, prefix)
