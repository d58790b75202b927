"""A web server on loopback, for token files and bucket listings. It misbehaves when it is told to."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from trainer.data import retry

PAGE = 2  # objects in a page of a listing


@dataclass
class Request:
    path: str
    query: dict
    headers: dict
    span: range | None


@dataclass
class Answer:
    status: int
    headers: dict
    body: object = b""  # bytes, or chunks of them with no declared length


def redirect(url):
    return Answer(302, {"Location": url})


class Site(ThreadingHTTPServer):
    """`files` maps paths to bytes. `meddle(request, answer)` may change the answer, or return another."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        self.files, self.requests, self.connections = {}, [], 0
        self.meddle = lambda request, answer: None
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on what they refuse."""

    def add(self, path, content):
        self.files[path] = bytes(content)
        return f"{self.url}/{path}"

    def served(self, sample_bytes):
        """How often each sample's offset was asked for."""
        spans = (r.span for r in self.requests if r.span and len(r.span) >= sample_bytes)
        return Counter(offset for span in spans for offset in span[::sample_bytes])

    def answer(self, request):
        if request.path == "storage/v1/b/bucket/o":
            return Answer(200, {}, json.dumps(self._listing(request.query)).encode())
        if (content := self.files.get(request.path)) is None:
            return Answer(404, {})
        span, headers = request.span, {"ETag": f'"{hash(content)}"'}
        if span is None:
            return Answer(200, headers, content)
        if span.start >= len(content):
            return Answer(416, {"Content-Range": f"bytes */{len(content)}"})
        headers["Content-Range"] = f"bytes {span.start}-{min(span.stop, len(content)) - 1}/{len(content)}"
        return Answer(206, headers, content[span.start : span.stop])

    def _listing(self, query):
        names = sorted(name for name in self.files if name.startswith(query.get("prefix", "")))
        start = int(query.get("pageToken", "+/0")[2:])
        items = [
            {"name": name, "size": str(len(self.files[name])), "mediaLink": self._link(name)}
            for name in names[start : start + PAGE]
        ]
        following = {"nextPageToken": f"+/{start + PAGE}"} if start + PAGE < len(names) else {}
        return ({"items": items} if items else {}) | following

    def _link(self, name):
        return f"{self.url}/{quote(name, safe='')}?generation=1&alt=media"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_GET(self):
        url, found = urlsplit(self.path), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        span = found and range(int(found[1]), int(found[2]) + 1)
        request = Request(unquote(url.path[1:]), dict(parse_qsl(url.query)), dict(self.headers), span)
        self.server.requests.append(request)
        answer = self.server.answer(request)
        answer = self.server.meddle(request, answer) or answer
        is_whole = isinstance(answer.body, bytes)
        length = {"Content-Length": len(answer.body)} if is_whole else {"Connection": "close"}
        self.send_response(answer.status)
        for name, value in (length | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines([answer.body] if is_whole else answer.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """It stands in for Google Cloud Storage too, and retries do not pause."""
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))
    with Site() as running:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", running.url)
        yield running
