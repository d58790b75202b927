"""One token file on a web server, read by ranges. Every reply must prove that it is the part asked for."""

import re

from httpx import URL

from trainer.data.retry import DataUnavailable, with_retries
from trainer.data.token_files import HEADER_BYTES, require_headerless
from trainer.data.web import Reply, Web, shown
from trainer.errors import TrainerError

MAX_FILE_BYTES = 10**13 - 1
_SIZE = r"[0-9]{1,13}"
_CONTENT_RANGE = re.compile(rf"bytes[ =]({_SIZE})-({_SIZE})/({_SIZE})", re.IGNORECASE)
_NO_RANGE = re.compile(rf"bytes[ =]\*/({_SIZE})", re.IGNORECASE)


class RemoteFile:
    def __init__(self, web: Web, url: URL, size: int | None = None) -> None:
        """`size` is for a file whose listing gave it, which then costs no request until it is read."""
        self.name = shown(url)
        self._web, self._url, self._size = web, url, size
        self._redirected: URL | None = None
        self._etag = ""
        self._is_checked = False

    def size(self) -> int:
        if self._size is None:
            self.check()
        return self._size or 0

    def check(self) -> None:
        """The first bytes tell more than a HEAD would: the size, any header, and that ranges work."""
        if not self._is_checked:
            require_headerless(self.read(range(HEADER_BYTES)), self.name)
            self._is_checked = True

    def read(self, wanted: range) -> bytes:
        return with_retries(lambda: self._read(wanted))

    def _read(self, wanted: range) -> bytes:
        # Going straight to where we were last sent saves a round trip, until that link expires.
        shortcut = self._redirected
        try:
            with self._web.get(shortcut or self._url, self.name, wanted) as reply:
                content = self._content(reply, wanted)
        except TrainerError:
            if not shortcut:
                raise
            self._redirected = None
            return self._read(wanted)
        self._redirected = reply.url if reply.url != self._url else None
        return content

    def _content(self, reply: Reply, wanted: range) -> bytes:
        size = self._size_in(reply, wanted)
        etag = reply.headers.get("etag", "").removeprefix("W/")
        if self._size not in (None, size) or (self._etag and etag and etag != self._etag):
            raise TrainerError(
                f"{self.name} has changed since it was opened, and clients may now read different samples: "
                "restore it, or restart every client"
            )
        self._size, self._etag = size, self._etag or etag
        length = len(range(wanted.start, min(wanted.stop, size)))
        content = reply.body(length) if length else b""
        if len(content) != length:
            raise DataUnavailable(self.name, "a reply's length is not its range's")
        return content

    def _size_in(self, reply: Reply, wanted: range) -> int:
        """The file's size, by a reply that holds as much of `wanted` as the file has."""
        content_range = reply.headers.get("content-range", "").strip()
        if reply.status == 416:  # which is right only if the file ends before the range begins
            found = _NO_RANGE.fullmatch(content_range or "bytes */0")
            if found and int(found[1]) <= wanted.start:
                return int(found[1])
        reply.require_success()
        if reply.status != 206 and not content_range:
            length = reply.headers.get("content-length", "")
            if wanted.start == 0 and re.fullmatch(_SIZE, length) and int(length) <= wanted.stop:
                return int(length)
            raise TrainerError(
                f"{self.name} is served whole, whatever Range is asked for: use a server that honours "
                "ranges, as nginx, Caddy and object stores do and Python's http.server does not"
            )
        if found := _CONTENT_RANGE.fullmatch(content_range):
            first, last, size = map(int, found.groups())
            if first == wanted.start and last == min(wanted.stop, size) - 1:
                return size
        raise TrainerError(
            f"{self.name} answered bytes {wanted[0]} to {wanted[-1]} with the Content-Range "
            f"{content_range[:60]!r}: use a server that honours ranges and gives the file's size"
        )
