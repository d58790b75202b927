"""An HTTP server on loopback that can be told to fail, for stand-ins of services."""

import json
import re
import threading
from contextlib import suppress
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

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    status: int = 200
    body: bytes | dict | list = b""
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
    span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
    return Reply(206, data[first : last + 1], headers | span)


class StandIn:
    """A context manager. Subclasses give `answer(request)`, which runs under a lock."""

    def __enter__(self):
        self.requests, self.faults, self.lock = [], [], threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, pattern, how, times=1, after=0):
        """Spoil requests whose "METHOD /path?query" has `pattern`, once `after` of them have passed.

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


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        stand_in, url = self.server.stand_in, urlsplit(self.path)
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers)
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
        with suppress(ConnectionError):
            self.send(reply, how)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def send(self, reply, how):
        is_json = not isinstance(reply.body, bytes)
        body = json.dumps(reply.body).encode() if is_json else reply.body
        kind = "application/json" if is_json else "application/octet-stream"
        self.send_response(reply.status)
        for key, value in ({"Content-Length": len(body), "Content-Type": kind} | reply.headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(
                body[: len(body) // 2] if how == CUT else _damaged(body) if how == DAMAGE else body
            )

    def log_message(self, *_):
        pass


def _damaged(data):
    return data[:-1] + bytes([data[-1] ^ 1])
