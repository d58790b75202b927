"""Samples from a data server, which gives them to the clients of the run's current epoch."""

import re
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from trainer.data import retry
from trainer.data import server_wire as wire
from trainer.data.hosts import Hosts
from trainer.data.retry import DataUnavailable, with_retries
from trainer.data.samples import ENDLESS, IGNORED, Batch, require_range
from trainer.data.server_wire import Malformed, Numbers, Refusal
from trainer.errors import TrainerError

_REQUEST_TOKENS = 1 << 20  # so that a reply fits a frame


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address.strip(), re.ASCII)
    if not found or not 0 < int(found[3]) < 1 << 16:
        raise TrainerError("the run's data server is not given as host:port: correct its data location")
    return found[1] or found[2], int(found[3])


class ServedSamples:
    """Opening shows only that a server answers: it tells nobody how much data it has."""

    def __init__(
        self,
        address: str,
        seq_len: int,
        vocab_size: int,
        hosts: Hosts,
        key: bytes,
        sign: Callable[[bytes], bytes],
    ) -> None:
        self._host, self._port = split_address(address)
        self._name = f"the data server at {address.strip()}"
        self._seq_len, self._vocab_size, self._hosts = seq_len, vocab_size, hosts
        self._key, self._sign = key, sign
        self._turn = Lock()  # upstream's server keeps one connection for each key
        self._open: list[socket.socket] = []
        weakref.finalize(self, _hang_up, self._open)
        with_retries(self._greet)

    def __len__(self) -> int:
        return ENDLESS

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, ENDLESS, self._name)
        size = max(1, _REQUEST_TOKENS // self._seq_len)
        parts = (self._fetch(start, min(start + size - 1, last)) for start in range(first, last + 1, size))
        samples = [sample for part in parts for sample in part]
        inputs, labels, positions, lengths = zip(*samples, strict=True)
        input_ids = self._array(inputs, "token", self._vocab_size)
        assert input_ids is not None
        return Batch(
            input_ids,
            self._array(labels, "label", self._vocab_size, spare=IGNORED),
            self._array(positions, "position", 1 << 31),
            self._documents(lengths),
        )

    def _greet(self) -> None:
        with self._connection():
            pass

    def _fetch(self, first: int, last: int) -> list[list[Numbers | None]]:
        limit = min(wire.longest_reply(last - first + 1, self._seq_len), wire.MAX_FRAME_BYTES)

        def attempt() -> list[list[Numbers | None]]:
            with self._connection() as connection:
                connection.sendall(wire.frame(wire.write_request(first, last)))
                reply = wire.read_reply(_receive(connection, limit), first, last)
                if reply is Refusal.NOT_IN_THIS_ROUND:  # its view of the chain may lag ours
                    raise DataUnavailable(self._name, "it does not see this client in the epoch")
            if isinstance(reply, Refusal):
                raise TrainerError(
                    f"samples {first} to {last} were asked for, but {self._name} does not have them: "
                    "add data or shorten the run"
                )
            return reply

        return with_retries(attempt)

    @contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        """After any failure it is closed, so that a late reply is never taken for the next request's."""
        with self._turn:
            try:
                try:
                    yield self._open[0] if self._open else self._connect()
                except BaseException:
                    _hang_up(self._open)
                    raise
            except OSError as error:
                raise DataUnavailable(self._name, error.strerror or str(error)) from None
            except Malformed as error:
                raise self._unusable(str(error)) from None

    def _connect(self) -> socket.socket:
        def dial(address: str) -> socket.socket:
            return socket.create_connection((address, self._port), retry.TIMEOUT)

        self._open.append(connection := self._hosts.connect(self._host, self._port, dial))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The server chooses what we sign. The swarm's messages are longer, so it can forge none of them.
        challenge = wire.read_challenge(_receive(connection, 1 + wire.CHALLENGE_BYTES))
        connection.sendall(wire.frame(wire.write_response(self._key, challenge, self._sign(challenge))))
        return connection

    def _array(
        self, rows: Sequence[Numbers | None], what: str, bound: int, spare: int = 0
    ) -> NDArray[np.int32] | None:
        if not (given := self._in_all_or_none(rows, f"{what}s")):
            return None
        if wrong := {len(row) for row in given} - {self._seq_len}:
            raise self._unusable(f"samples of {min(wrong)} {what}s, and the run's have {self._seq_len}")
        values = np.stack(given)
        if len(beyond := values[((values < 0) | (values >= bound)) & (values != spare)]):
            raise self._unusable(f"{what} {beyond[0]}, and the model takes 0 to {bound - 1}")
        return values.astype(np.int32)

    def _documents(self, rows: Sequence[Numbers | None]) -> list[list[int]] | None:
        samples = [row.tolist() for row in self._in_all_or_none(rows, "sequence lengths")]
        if any(min(lengths, default=0) < 0 or sum(lengths) > self._seq_len for lengths in samples):
            raise self._unusable("sequence lengths that do not fit their sample")
        # What they leave over is padding, which is kept apart like a document.
        return [list(filter(None, [*lengths, self._seq_len - sum(lengths)])) for lengths in samples] or None

    def _in_all_or_none(self, rows: Sequence[Numbers | None], what: str) -> list[Numbers]:
        given = [row for row in rows if row is not None]
        if 0 < len(given) < len(rows):
            raise self._unusable(f"{what} for some samples and not for others")
        return given

    def _unusable(self, what: str) -> TrainerError:
        return TrainerError(
            f"{self._name} sent {what}: check that it is a data server, and set up for this run"
        )


def _receive(connection: socket.socket, limit: int) -> bytes:
    deadline = time.monotonic() + retry.LONGEST_REPLY

    def exactly(length: int) -> bytes:
        received = bytearray()
        while len(received) < length:
            if not (chunk := connection.recv(min(length - len(received), 1 << 20))):
                raise ConnectionError("it closed the connection")
            if time.monotonic() > deadline:
                raise TimeoutError("its reply arrives too slowly")
            received += chunk
        return bytes(received)

    return exactly(wire.frame_length(exactly(wire.LENGTH_BYTES), limit))


def _hang_up(connections: list[socket.socket]) -> None:
    while connections:
        connections.pop().close()
