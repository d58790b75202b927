"""Typed messages between processes. On the wire each is a JSON header, then its bytes and arrays, raw.

Nothing is pickled, because a worker on another machine is reached over TCP.
"""

import asyncio
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Generic, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator, TypeAdapter

_LENGTH = struct.Struct("<I")
_HEADER = TypeAdapter(tuple[str, str, list[int]])  # the message's type, its fields, and the blobs' sizes
_MAX_HEADER_BYTES = 64 << 20
_WRITE_BYTES = 1 << 20
_TYPES: dict[str, type["Message"]] = {}


def _blob(index: int, info: Any) -> Any:
    return info.context[index]


def _array(entry: tuple[int, str, list[int]], info: Any) -> NDArray[Any]:
    index, dtype, shape = entry
    return np.frombuffer(_blob(index, info), dtype).reshape(shape)


# In the header, these fields hold the position of their data among the blobs that follow it.
Blob = Annotated[bytes, PlainValidator(_blob)]
Array = Annotated[NDArray[Any], PlainValidator(_array)]


@dataclass_transform(frozen_default=True)
class Message:
    """Every subclass is a frozen dataclass. Its name identifies it on the wire."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _TYPES[cls.__name__] = dataclass(frozen=True)(cls)


R = TypeVar("R", bound=Message, covariant=True)


class Command(Message, Generic[R]):
    """A message whose reply is an `R`."""


class Done(Message):
    """The reply to a command that has no result."""


class ErrorReply(Message):
    error: str  # the message of a TrainerError


def encode(message: Message) -> list[bytes]:
    """The frames to write, in order."""
    blobs: list[bytes] = []

    def to_json(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            blobs.append(value.tobytes())
            return len(blobs) - 1, value.dtype.str, value.shape
        if isinstance(value, bytes):
            blobs.append(value)
            return len(blobs) - 1
        return str(value.absolute()) if isinstance(value, Path) else vars(value)

    fields = json.dumps(message, default=to_json)  # this fills `blobs`
    header = json.dumps([type(message).__name__, fields, [len(blob) for blob in blobs]]).encode()
    return [_LENGTH.pack(len(header)) + header, *blobs]


def write(stream: BinaryIO, message: Message) -> None:
    stream.writelines(encode(message))
    stream.flush()


def read(stream: BinaryIO) -> Message:
    def exactly(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    name, fields, sizes = _HEADER.validate_json(exactly(_header_size(exactly(_LENGTH.size))))
    return _decode(name, fields, [exactly(size) for size in sizes])


async def send(stream: asyncio.StreamWriter, frames: Sequence[bytes]) -> None:
    """In small writes, so that the event loop never copies a whole round's payloads at once."""
    for frame in frames:
        for start in range(0, len(frame), _WRITE_BYTES):
            stream.write(frame[start : start + _WRITE_BYTES])
            await stream.drain()


async def receive(stream: asyncio.StreamReader) -> Message:
    size = _header_size(await stream.readexactly(_LENGTH.size))
    name, fields, sizes = _HEADER.validate_json(await stream.readexactly(size))
    return _decode(name, fields, [await stream.readexactly(size) for size in sizes])


def _header_size(prefix: bytes) -> int:
    size: int = _LENGTH.unpack(prefix)[0]
    if size > _MAX_HEADER_BYTES:
        raise ValueError("not an engine message")
    return size


def _decode(name: str, fields: str, blobs: list[bytes]) -> Message:
    try:
        return _validator(name).validate_python(json.loads(fields), context=blobs)
    except (LookupError, TypeError):
        raise ValueError("not an engine message") from None


@cache
def _validator(name: str) -> TypeAdapter[Message]:
    return TypeAdapter(_TYPES[name])
