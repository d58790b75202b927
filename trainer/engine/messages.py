"""Messages between the engine and its workers: a JSON header, then raw blobs.

Nothing is pickled, because a worker on another machine is reached over TCP.
"""

import asyncio
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES = 64 << 20
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    blobs: Sequence[bytes] = ()

    def frames(self) -> list[bytes]:
        header = json.dumps([self.kind, self.fields, [len(blob) for blob in self.blobs]]).encode()
        return [_LENGTH.pack(len(header)) + header, *self.blobs]


def read(stream: BinaryIO) -> Message:
    def exactly(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    kind, fields, sizes = json.loads(exactly(_header_size(exactly(_LENGTH.size))))
    return Message(kind, fields, [exactly(size) for size in sizes])


async def send(stream: asyncio.StreamWriter, message: Message) -> None:
    """In pieces, so that a round's payloads are not copied once for each worker while the loop waits."""
    for frame in message.frames():
        for start in range(0, len(frame), _PIECE_BYTES):
            stream.write(frame[start : start + _PIECE_BYTES])
            await stream.drain()


async def receive(stream: asyncio.StreamReader) -> Message:
    size = _header_size(await stream.readexactly(_LENGTH.size))
    kind, fields, sizes = json.loads(await stream.readexactly(size))
    return Message(kind, fields, [await stream.readexactly(size) for size in sizes])


def _header_size(prefix: bytes) -> int:
    size: int = _LENGTH.unpack(prefix)[0]
    if size > _MAX_HEADER_BYTES:
        raise ValueError("not an engine message")
    return size
