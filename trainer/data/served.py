"""Samples from a data server, which gives them to the clients of the run's current epoch."""

import re
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from trainer.data import retry
from trainer.data import server_wire as wire
from trainer.data.hosts import Hosts
from trainer.data.retry import DataUnavailable, with_retries
from trainer.data.samples import ENDLESS, Batch, InvalidSamples, checked_batch, require_range
from trainer.data.server_wire import Malformed, Numbers, Refusal
from trainer.errors import TrainerError

_REQUEST_TOKENS = 1 << 20  # so that a reply fits a frame


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address.strip(), re.ASCII)
    if not found or not 0 < int(found[3]) < 1 << 16:
        raise TrainerError("the run's data server is not given as host:port: correct its data location")
    return found[1] or found[2], int(found[3])


class ServedSamples:
    """Opening only checks that the server answers. The protocol does not report how much data it has."""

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
        self._lock = Lock()  # Psyche's server keeps one connection for each key
        self._open: list[socket.socket] = []
        weakref.finalize(self, _close_all, self._open)
        with_retries(self._check_connection)

    def __len__(self) -> int:
        return ENDLESS

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, ENDLESS, self._name)
        size = max(1, _REQUEST_TOKENS // self._seq_len)
        parts = (self._fetch(start, min(start + size - 1, last)) for start in range(first, last + 1, size))
        rows = [row for part in parts for row in part]
        try:
            return checked_batch(rows, self._seq_len, self._vocab_size, position_limit=1 << 31)
        except InvalidSamples as error:
            raise self._unusable(str(error)) from None

    def _check_connection(self) -> None:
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
                    f"samples {first} to {last} were requested, but {self._name} does not have them: "
                    "add data or shorten the run"
                )
            return reply

        return with_retries(attempt)

    @contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        """Closed after any failure, so that a late reply is never matched to a new request."""
        with self._lock:
            try:
                try:
                    yield self._open[0] if self._open else self._connect()
                except BaseException:
                    _close_all(self._open)
                    raise
            except OSError as error:
                raise DataUnavailable(self._name, error.strerror or str(error)) from None
            except Malformed as error:
                raise self._unusable(str(error)) from None

    def _connect(self) -> socket.socket:
        def connect_to(address: str) -> socket.socket:
            return socket.create_connection((address, self._port), retry.TIMEOUT)

        self._open.append(connection := self._hosts.connect(self._host, self._port, connect_to))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The server chooses what we sign. The swarm's messages are longer, so it cannot forge one.
        challenge = wire.read_challenge(_receive(connection, 1 + wire.CHALLENGE_BYTES))
        connection.sendall(wire.frame(wire.write_response(self._key, challenge, self._sign(challenge))))
        return connection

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


def _close_all(connections: list[socket.socket]) -> None:
    while connections:
        connections.pop().close()
