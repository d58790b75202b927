"""A folder of a Google Cloud Storage bucket, and the manifest that pins the versions of its files."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from trainer.errors import TrainerError

CREDENTIALS = "GOOGLE_APPLICATION_CREDENTIALS"
MANIFEST = "manifest.json"
BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]+[a-z0-9]")
_MAX_MANIFEST_BYTES = 1 << 20
_RETRY_SECONDS = 30.0  # for one request


class StoredFile(BaseModel):
    filename: str
    generation: Annotated[int, Field(gt=0)]
    size_bytes: int


class GcsManifest(BaseModel):
    """Psyche's format. The metadata has timestamp, epoch, step and run_id."""

    metadata: dict[str, Any] = {}
    files: Annotated[list[StoredFile], Field(max_length=1000)]


class BucketFolder:
    """Every method blocks. Use `open_folder`."""

    def __init__(self, bucket: str, prefix: str, name: str) -> None:
        from google.cloud import storage

        self.prefix, self.name = prefix, name
        self.bucket = storage.Client(project=None, credentials=_credentials()).bucket(bucket)
        self.retry = storage.retry.DEFAULT_RETRY.with_timeout(_RETRY_SECONDS)

    def find(self, name: str, generation: int | None = None) -> Any:
        """The object with its size, generation and checksum, or None."""
        return self.bucket.get_blob(self.prefix + name, generation=generation, retry=self.retry)

    def manifest(self) -> GcsManifest | None:
        if (found := self.find(MANIFEST)) is None:
            return None
        try:
            text = found.download_as_bytes(retry=self.retry) if found.size <= _MAX_MANIFEST_BYTES else b""
            return GcsManifest.model_validate_json(text)
        except ValidationError:
            raise TrainerError(
                f"{MANIFEST} in {self.name} is not a list of files and generations: fix it, or remove it"
            ) from None


@contextmanager
def open_folder(
    bucket: str, prefix: str | None, action: str = "download the model in"
) -> Iterator[BucketFolder]:
    """Turns the libraries' errors into "cannot `action` gs://...: cause and fix"."""
    require_library()
    if not BUCKET_NAME.fullmatch(bucket):
        raise TrainerError(f"{bucket!r} is not the name of a bucket: check the run's checkpoint")
    prefix = f"{prefix.rstrip('/')}/" if prefix and prefix.rstrip("/") else ""
    name = repr(f"gs://{bucket}/{prefix}")
    try:
        yield BucketFolder(bucket, prefix, name)
    except TrainerError:
        raise
    except Exception as error:  # noqa: BLE001 - four libraries each raise their own errors
        raise TrainerError(f"cannot {action} {name}: {_cause_and_fix(error)}") from None


def require_library() -> None:
    try:
        import google.cloud.storage  # noqa: F401
    except ImportError:
        raise TrainerError(
            "Google Cloud Storage needs the `gcs` extra: pip install '.[gcs]' in the project's folder"
        ) from None


def is_same(path: Path, stored: Any) -> bool:
    """Compares the size and the CRC32C. Reads the whole file."""
    import google_crc32c

    if path.stat().st_size != stored.size:
        return False
    checksum: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    with path.open("rb") as file:
        for piece in iter(lambda: file.read(1 << 22), b""):
            checksum.update(piece)
    return bool(base64.b64encode(checksum.digest()).decode() == stored.crc32c)


def _credentials() -> Any:
    """By default the library would also try gcloud's files and the cloud's metadata server."""
    from google.auth.credentials import AnonymousCredentials
    from google.oauth2 import credentials, service_account

    if not (path := os.environ.get(CREDENTIALS)):
        return AnonymousCredentials()
    loaders = {
        "service_account": service_account.Credentials.from_service_account_info,
        "authorized_user": credentials.Credentials.from_authorized_user_info,
    }
    # Neither message repeats the variable, which may hold the key itself by mistake.
    try:
        fields = json.loads(Path(path).read_bytes())
        return loaders[fields["type"]](fields)
    except OSError as error:
        raise TrainerError(
            f"cannot read the file that {CREDENTIALS} names ({error.strerror}): check it"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise TrainerError(
            f"{CREDENTIALS} names neither a service account's JSON key nor a user's credentials: name one"
        ) from None


def _cause_and_fix(error: BaseException) -> str:
    """Never quotes the library's own message, which can hold an upload session's secret URL."""
    from google.api_core.exceptions import GoogleAPICallError, RetryError
    from google.auth.exceptions import RefreshError

    if isinstance(error, RetryError):
        return _cause_and_fix(error.cause)
    if isinstance(error, RefreshError):
        return f"the key in {CREDENTIALS} was rejected; create a new one"
    if isinstance(error, GoogleAPICallError):
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"access is denied; set {CREDENTIALS} to the key of an account that has it"
        if error.code == HTTPStatus.NOT_FOUND:
            return "the bucket or a file in it does not exist; check the name"
        return f"it answered with status {int(error.code or 0)}; try again"
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        return error.strerror
    return f"the transfer failed ({type(error).__name__}); check the network"
