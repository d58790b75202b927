"""The HTTP server behind every fake service in the tests. It listens on loopback and can be told to fail."""

import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

CUT = "cut"  # the connection ends halfway through the request's body, or else through the reply's
DAMAGE = "damage"  # the last byte of the request's body is changed, or else that of the reply's


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes = field(default=b"", repr=False)

    @property
    def span(self):
        """The bytes that a Range header with both ends asks for."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return found and range(int(found[1]), int(found[2]) + 1)

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    status: int = 200
    body: object = b""  # bytes, a dict or list for JSON, or an iterator of bytes with no declared length
    headers: dict = field(default_factory=dict)


@dataclass
class Fault:
    pattern: str
    how: object
    times: float
    after: int
    hits: int = 0


def ranged(request, data, headers):
    if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return Reply(200, data, headers)
    first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return Reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
    span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
    return Reply(206, data[first : last + 1], headers | span)


class StandIn:
    """A context manager. Subclasses give `answer(request)`, which runs under a lock."""

    root = ""  # removed from the start of each request's path
    protocol = "HTTP/1.0"  # 1.1 keeps connections open
    tls = None

    def __enter__(self):
        self.requests, self.faults, self.connections, self.lock = [], [], 0, threading.RLock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stand_in, self.port = self, self._server.server_port
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"https://localhost:{self.port}" if self.tls else f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def meddle(self, request, reply):
        """Tests replace this to change a reply, return another, or block. It runs outside the lock."""

    def fail(self, pattern, how, times=1, after=0):
        """Break requests whose "METHOD /path?query" has `pattern`, once `after` of them have passed.

        `how` is a status, CUT, DAMAGE, or a function to call before answering as usual.
        """
        self.faults.append(Fault(pattern, how, times, after))
        return self.faults[-1]

    def asked(self, method, pattern):
        return [r for r in self.requests if r.method == method and re.search(pattern, r.path)]

    def fault_for(self, line):
        with self.lock:
            for fault in self.faults:
                if re.search(fault.pattern, line):
                    fault.after -= 1
                    if fault.after < 0 and fault.hits < fault.times:
                        fault.hits += 1
                        return fault.how
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients disconnect when they reject a reply
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.protocol_version = self.server.stand_in.protocol
        self.server.stand_in.connections += 1

    def serve(self):
        stand_in, url = self.server.stand_in, urlsplit(self.path)
        path = unquote(url.path).removeprefix(stand_in.root)
        request = Request(self.command, path, dict(parse_qsl(url.query)), self.headers)
        stand_in.requests.append(request)
        how = stand_in.fault_for(f"{self.command} {unquote(self.path)}")
        if length := int(self.headers.get("Content-Length", 0)):
            request.body = self.rfile.read(length // 2 if how == CUT else length)
            if len(request.body) < length:
                return
        if callable(how):
            how()
        if how == DAMAGE and length:
            request.body, how = _damaged(request.body), None
        with stand_in.lock:
            reply = Reply(how) if isinstance(how, int) else stand_in.answer(request)
        self.send(stand_in.meddle(request, reply) or reply, how)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def send(self, reply, how):
        is_json = isinstance(reply.body, dict | list)
        body = json.dumps(reply.body).encode() if is_json else reply.body
        headers = {"Content-Type": "application/json" if is_json else "application/octet-stream"}
        if isinstance(body, bytes):
            headers["Content-Length"] = len(body)
            body = [body[: len(body) // 2] if how == CUT else _damaged(body) if how == DAMAGE else body]
        else:
            headers["Connection"] = "close"
        self.send_response(reply.status)
        for key, value in (headers | reply.headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.writelines(body)

    def log_message(self, *_):
        pass


def _damaged(data):
    return data[:-1] + bytes([data[-1] ^ 1])
