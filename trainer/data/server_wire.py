"""The data server's messages, as Psyche's: a big-endian length of four bytes, then a postcard value.

server  00 challenge[32]
client  00 bytes(key[32] bytes(challenge) signature[64])
client  01 00 first last
server  01 00 first last list<sample>, or 01 01 first last reason
sample  input_ids: list<i32>, and then labels, position_ids and sequence_lengths, each an option<list<i32>>
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from trainer.data.samples import Batch

MAX_FRAME_BYTES = 64 << 20
LENGTH_BYTES = 4
CHALLENGE_BYTES = 32
RESPONSE_BYTES = 132  # the longest message from a client

_RESPONSE_START = b"\x00\x81\x01"  # the tag, and the envelope's length
_MESSAGE, _SAMPLES, _REFUSAL, _REQUEST = 1, 0, 1, 0
_LONGEST_VARINT = 9  # so every number fits an int64

Numbers = NDArray[np.int64]


class Malformed(Exception):
    """The message is a noun phrase, to follow "it sent"."""


class Refusal(IntEnum):
    NOT_IN_THIS_ROUND = 0
    NO_SUCH_SAMPLES = 1


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(LENGTH_BYTES, "big") + message


def frame_length(prefix: bytes, limit: int) -> int:
    if (length := int.from_bytes(prefix, "big")) > limit:
        raise Malformed("too long a message")
    return length


def longest_reply(samples: int, seq_len: int) -> int:
    """With all four lists as long as the sample, and five bytes to each number."""
    return 32 + samples * 4 * 5 * (seq_len + 2)


def write_challenge(challenge: bytes) -> bytes:
    return b"\x00" + challenge


def read_challenge(message: bytes) -> bytes:
    if len(message) != 1 + CHALLENGE_BYTES or message[0]:
        raise Malformed("no challenge")
    return message[1:]


def write_response(key: bytes, challenge: bytes, signature: bytes) -> bytes:
    return _RESPONSE_START + key + bytes([CHALLENGE_BYTES]) + challenge + signature


def read_response(message: bytes, challenge: bytes) -> tuple[bytes, bytes]:
    """The key, and its signature of the challenge, which is yet to be verified."""
    key, signature = message[len(_RESPONSE_START) :][:32], message[-64:]
    if message != write_response(key, challenge, signature):
        raise Malformed("no response to the challenge")
    return key, signature


def write_request(first: int, last: int) -> bytes:
    return _write([_MESSAGE, _REQUEST, first, last])


def read_request(message: bytes) -> tuple[int, int]:
    numbers = _read(message).tolist()
    if len(numbers) != 4 or numbers[:2] != [_MESSAGE, _REQUEST]:
        raise Malformed("no request")
    return numbers[2], numbers[3]


def write_reply(first: int, last: int, reply: Batch | Refusal) -> bytes:
    if isinstance(reply, Refusal):
        return _write([_MESSAGE, _REFUSAL, first, last, reply])
    parts: list[Sequence[int] | Numbers] = [[_MESSAGE, _SAMPLES, first, last, len(reply)]]
    for row, tokens in enumerate(reply.input_ids):
        parts += [len(tokens)], _zigzag(tokens)
        for column in (reply.labels, reply.position_ids, reply.sequence_lengths):
            parts += [[0]] if column is None else [[1, len(column[row])], _zigzag(column[row])]
    return _write(np.concatenate(parts))


def read_reply(message: bytes, first: int, last: int) -> list[list[Numbers | None]] | Refusal:
    """Each sample's four lists. Tags, counts and tokens are all varints, so they are decoded in one go."""
    numbers = _read(message)
    head, place = numbers[:5].tolist(), 5
    for refusal in Refusal:
        if head == [_MESSAGE, _REFUSAL, first, last, refusal]:
            return refusal
    if head != [_MESSAGE, _SAMPLES, first, last, last - first + 1]:
        raise Malformed("other samples than were asked for")

    def take(count: int) -> Numbers:
        nonlocal place
        place += count
        if place > len(numbers):
            raise Malformed("a sample that is cut short")
        return numbers[place - count : place]

    def take_list() -> Numbers:
        zigzagged = take(int(take(1)[0]))
        return zigzagged >> 1 ^ -(zigzagged & 1)

    samples: list[list[Numbers | None]] = [
        [take_list(), *(take_list() if take(1)[0] else None for _ in range(3))] for _ in range(head[4])
    ]
    if place < len(numbers):
        raise Malformed("more than the samples")
    return samples


def _zigzag(values: Sequence[int] | NDArray[np.int32]) -> Numbers:
    wide = np.asarray(values, np.int64)
    return wide << 1 ^ wide >> 63


def _write(numbers: Sequence[int] | Numbers) -> bytes:
    rest = np.asarray(numbers, np.int64)
    columns, present = [], [np.ones(len(rest), bool)]
    while present[-1].any():
        low, rest = (rest & 0x7F).astype(np.uint8), rest >> 7
        present.append(rest > 0)
        columns.append(low | present[-1].astype(np.uint8) << 7)
    return bytes(np.stack(columns, axis=1)[np.stack(present[:-1], axis=1)])


def _read(message: bytes) -> Numbers:
    data = np.frombuffer(message, np.uint8)
    ends = np.flatnonzero(data < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if not message or message[-1] >= 0x80 or lengths.max() > _LONGEST_VARINT:
        raise Malformed("a broken number")
    numbers = data[ends].astype(np.int64)
    for back in range(1, lengths.max()):
        longer = lengths > back
        numbers[longer] = numbers[longer] << 7 | data[ends[longer] - back] & 0x7F
    return numbers
