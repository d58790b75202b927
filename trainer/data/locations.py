"""The three ways to name token files on the web, and the files that each stands for."""

import os
from dataclasses import dataclass
from urllib.parse import quote

from httpx import URL
from pydantic import BaseModel, Field, ValidationError

from trainer.data.index import numbered_urls
from trainer.data.remote_file import MAX_FILE_BYTES, RemoteFile
from trainer.data.token_files import SUFFIXES
from trainer.data.web import Web, parse_url, shown
from trainer.errors import TrainerError

MAX_FILES = 100_000
MAX_PAGES = 1000
_MAX_PAGE_BYTES = 4 << 20  # a page lists 1,000 objects at most
_STORAGE = "https://storage.googleapis.com"


@dataclass(frozen=True)
class Numbered:
    url_template: str
    start_index: int
    n_left_pad_zeros: int
    num_files: int


@dataclass(frozen=True)
class Bucket:
    """A public one, on Google Cloud Storage."""

    name: str
    prefix: str


Location = str | Numbered | Bucket


class _Object(BaseModel):
    name: str = Field(max_length=1024)
    size: int = Field(ge=0, le=MAX_FILE_BYTES)
    link: str = Field(alias="mediaLink", max_length=4096)


class _Page(BaseModel):
    items: list[_Object] = []
    following: str = Field("", alias="nextPageToken", max_length=4096)


def files_at(location: Location, web: Web, room: int = MAX_FILES) -> list[RemoteFile]:
    """In upstream's order. More than `room` of them are refused."""
    match location:
        case Numbered(template, start, width, count):
            _require_room(count, room)
            return [RemoteFile(web, parse_url(url)) for url in numbered_urls(template, start, count, width)]
        case Bucket():
            listed = sorted(_listing(location, web, room), key=lambda item: item.link)
            return [RemoteFile(web, parse_url(item.link), item.size) for item in listed]
        case str():
            _require_room(1, room)
            return [RemoteFile(web, parse_url(location))]


def _listing(bucket: Bucket, web: Web, room: int) -> list[_Object]:
    url, objects = _listing_url(bucket), list[_Object]()
    for _ in range(MAX_PAGES):
        try:
            page = _Page.model_validate_json(web.document(url, _MAX_PAGE_BYTES))
        except ValidationError:
            raise TrainerError(f"{shown(url)} is not a bucket's listing: check the bucket's name") from None
        objects += (item for item in page.items if item.name.endswith(SUFFIXES))
        _require_room(len(objects), room)
        if not page.following:
            return objects
        url = url.copy_set_param("pageToken", page.following)
    raise TrainerError(f"the listing of {shown(url)} has over {MAX_PAGES:,} pages: narrow filter_directory")


def _listing_url(bucket: Bucket) -> URL:
    if not bucket.name.strip():
        raise TrainerError("the run's data has an empty bucket_name: give the bucket's name")
    service = os.environ.get("STORAGE_EMULATOR_HOST", "").strip().rstrip("/") or _STORAGE
    service = service if "://" in service else f"http://{service}"
    query = f"fields=nextPageToken,items(name,size,mediaLink)&prefix={quote(bucket.prefix, safe='')}"
    return parse_url(f"{service}/storage/v1/b/{quote(bucket.name.strip(), safe='')}/o?{query}")


def _require_room(files: int, room: int) -> None:
    if files > room:
        raise TrainerError(f"the run's data is in more than {MAX_FILES:,} files: use fewer and larger ones")
