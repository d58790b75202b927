"""Google Cloud Storage's JSON API, as far as google-cloud-storage needs it. Buckets keep no old versions."""

import base64
import json
import re
from dataclasses import dataclass, field
from itertools import count

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.standins.server import Reply, StandIn, ranged

ACCESS_TOKEN = "ya29.SecretThatMayWrite"
_OBJECTS = re.compile(r"(/download|/upload)?/storage/v1/b/([^/]+)/o(?:/(.+))?", re.DOTALL)
_PAGE = 3


@dataclass
class Stored:
    data: bytes = field(repr=False)
    generation: int
    fields: dict = field(default_factory=dict)  # which replace the true ones


class Gcs(StandIn):
    """Anyone may read a bucket that is not in `private`. Only the holder of `key_file` may write."""

    def __init__(self):
        self.buckets, self.private = {}, set()
        self._generations, self._sessions = count(1_700_000_000_000_000), []

    def use(self, monkeypatch):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", self.url)
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        return self

    def key_file(self, folder):
        """A service account's, which gets its tokens from this server."""
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        account = {"type": "service_account", "client_email": "uploader@example.invalid"}
        (folder / "key.json").write_text(
            json.dumps(account | {"private_key": key.decode(), "token_uri": f"{self.url}/token"})
        )
        return str(folder / "key.json")

    def put(self, bucket, name, data, **fields):
        """Makes the bucket if need be. Returns the generation."""
        with self.lock:
            stored = Stored(data.encode() if isinstance(data, str) else data, next(self._generations), fields)
            self.buckets.setdefault(bucket, {})[name] = stored
            return stored.generation

    def files(self, bucket, prefix):
        return {
            name.removeprefix(f"{prefix}/"): stored.data
            for name, stored in self.buckets[bucket].items()
            if name.startswith(f"{prefix}/")
        }

    def answer(self, request):
        if request.path == "/token":
            return Reply(200, {"access_token": ACCESS_TOKEN, "expires_in": 3600})
        if request.path == "/session":
            return self._continue(request, self._sessions[int(request.query["number"])])
        if not (route := _OBJECTS.fullmatch(request.path)) or route[2] not in self.buckets:
            return _error(404)
        kind, bucket, name = route.groups()
        is_known = request.headers.get("Authorization") == f"Bearer {ACCESS_TOKEN}"
        if not is_known and (kind == "/upload" or bucket in self.private):
            return _error(403)
        if kind == "/upload":
            return self._begin(request, bucket)
        if name is None:
            return self._list(request.query, bucket)
        stored = self.buckets[bucket].get(name)
        if stored is None or int(request.query.get("generation", stored.generation)) != stored.generation:
            return _error(404)
        if kind == "/download":
            return ranged(request, stored.data, {"x-goog-generation": stored.generation})
        return Reply(200, self._describe(bucket, name))

    def _describe(self, bucket, name):
        stored = self.buckets[bucket][name]
        numbers = {"generation": str(stored.generation), "size": str(len(stored.data))}
        return {"name": name, "bucket": bucket, "crc32c": _crc32c(stored.data)} | numbers | stored.fields

    def _list(self, query, bucket):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = [name for name in sorted(self.buckets[bucket]) if name.startswith(prefix)]
        if delimiter := query.get("delimiter"):
            names = [name for name in names if delimiter not in name.removeprefix(prefix)]
        more = {"nextPageToken": str(start + _PAGE)} if len(names) > start + _PAGE else {}
        return Reply(200, {"items": [self._describe(bucket, n) for n in names[start : start + _PAGE]]} | more)

    def _begin(self, request, bucket):
        required = request.query.get("ifGenerationMatch")
        if request.query["uploadType"] == "resumable":
            self._sessions.append((bucket, request.json(), required, bytearray()))
            return Reply(
                headers={"Location": f"{self.url}/session?number={len(self._sessions) - 1}&id=Secret"}
            )
        boundary = request.body.partition(b"\r\n")[0]
        fields, data = (part.partition(b"\r\n\r\n")[2][:-2] for part in request.body.split(boundary)[1:3])
        return self._create(bucket, json.loads(fields), required, data)

    def _continue(self, request, session):
        *upload, received = session
        start, total = re.fullmatch(
            r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]
        ).groups()
        if start:
            received[int(start) :] = request.body
        if str(len(received)) == total:
            return self._create(*upload, bytes(received))
        return Reply(308, headers={"Range": f"bytes=0-{len(received) - 1}"} if received else {})

    def _create(self, bucket, fields, required, data):
        present = self.buckets[bucket].get(fields["name"])
        if required and int(required) != (present.generation if present else 0):
            return _error(412)
        if fields.get("crc32c", _crc32c(data)) != _crc32c(data):
            return _error(400)
        self.put(bucket, fields["name"], data)
        return Reply(200, self._describe(bucket, fields["name"]))


def _error(status):
    return Reply(status, {"error": {"code": status, "message": "refused"}})


def _crc32c(data):
    import google_crc32c

    return base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
