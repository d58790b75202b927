"""One token file on a web server, read by ranges. Each response is checked against the request."""

import re

from httpx import URL

from trainer.data.retry import DataUnavailable, with_retries
from trainer.data.token_files import HEADER_BYTES, require_headerless
from trainer.data.web import WebClient, WebResponse, redacted
from trainer.errors import TrainerError

MAX_FILE_BYTES = 10**13 - 1
_SIZE = r"[0-9]{1,13}"
_CONTENT_RANGE = re.compile(rf"bytes[ =]({_SIZE})-({_SIZE})/({_SIZE})", re.IGNORECASE)
_NO_RANGE = re.compile(rf"bytes[ =]\*/({_SIZE})", re.IGNORECASE)


class RemoteFile:
    def __init__(self, web: WebClient, url: URL, size: int | None = None) -> None:
        """If a listing gave the `size`, no request is made until the file is read."""
        self.name = redacted(url)
        self._web, self._url, self._size = web, url, size
        self._redirected: URL | None = None
        self._etag = ""
        self._is_checked = False

    def size(self) -> int:
        if self._size is None:
            self.check()
        return self._size or 0

    def check(self) -> None:
        """Reads the first bytes. Unlike HEAD, that also finds a NumPy header and shows that ranges work."""
        if not self._is_checked:
            require_headerless(self.read(range(HEADER_BYTES)), self.name)
            self._is_checked = True

    def read(self, wanted: range) -> bytes:
        return with_retries(lambda: self._read(wanted))

    def _read(self, wanted: range) -> bytes:
        # Reusing the last redirect's target saves a round trip, until that link expires.
        target = self._redirected
        try:
            with self._web.get(target or self._url, self.name, wanted) as response:
                content = self._content(response, wanted)
        except TrainerError:
            if not target:
                raise
            self._redirected = None
            return self._read(wanted)
        self._redirected = response.url if response.url != self._url else None
        return content

    def _content(self, response: WebResponse, wanted: range) -> bytes:
        size = self._size_in(response, wanted)
        etag = response.headers.get("etag", "").removeprefix("W/")
        if self._size not in (None, size) or (self._etag and etag and etag != self._etag):
            raise TrainerError(
                f"{self.name} has changed since it was opened, and clients may now read different samples: "
                "restore it, or restart every client"
            )
        self._size, self._etag = size, self._etag or etag
        length = len(range(wanted.start, min(wanted.stop, size)))
        content = response.body(length) if length else b""
        if len(content) != length:
            raise DataUnavailable(self.name, "a response's length does not match its Content-Range")
        return content

    def _size_in(self, response: WebResponse, wanted: range) -> int:
        """The file's size. Raises unless the response holds as much of `wanted` as the file has."""
        content_range = response.headers.get("content-range", "").strip()
        if response.status == 416:  # which is right only if the file ends before the range begins
            found = _NO_RANGE.fullmatch(content_range or "bytes */0")
            if found and int(found[1]) <= wanted.start:
                return int(found[1])
        response.require_success()
        if response.status != 206 and not content_range:
            length = response.headers.get("content-length", "")
            if wanted.start == 0 and re.fullmatch(_SIZE, length) and int(length) <= wanted.stop:
                return int(length)
            raise TrainerError(
                f"{self.name} is served whole, ignoring the Range header: use a server that supports "
                "ranges, as nginx, Caddy and object stores do and Python's http.server does not"
            )
        if found := _CONTENT_RANGE.fullmatch(content_range):
            first, last, size = map(int, found.groups())
            if first == wanted.start and last == min(wanted.stop, size) - 1:
                return size
        raise TrainerError(
            f"{self.name} answered bytes {wanted[0]} to {wanted[-1]} with the Content-Range "
            f"{content_range[:60]!r}: use a server that supports ranges and gives the file's size"
        )
