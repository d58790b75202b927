"""One client on several machines, started by torchrun with one process on each.

The first machine is the leader. It runs the engine, and listens one port above MASTER_PORT while it lives.
The followers wait on that port. Each new engine asks them to start workers, which connect straight to it.
"""

import asyncio
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from trainer.engine import messages
from trainer.engine.driver.process import WORKER_MODULE, ChildProcess, worker_environment
from trainer.engine.errors import EngineCrashed
from trainer.engine.messages import Message
from trainer.errors import TrainerError

_JOIN_SECONDS = 300
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.1

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class TorchrunGroup:
    machine: int
    machines: int
    host: str  # the leader's
    port: int

    @property
    def leads(self) -> bool:
        return self.machine == 0


class StartWorkers(Message):
    port: int  # on the leader, for the workers to connect to
    workers: int
    threads: int | None


def join_cluster() -> TorchrunGroup | None:
    """This process's place under torchrun, or None on a single machine.

    Call it first thing: the leader starts listening here, so that followers notice its exit however early.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if os.environ.get("LOCAL_WORLD_SIZE") != "1":
        raise TrainerError("each machine starts its own workers: run torchrun with --nproc-per-node 1")
    try:
        machine, machines, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        cluster = TorchrunGroup(machine, machines, os.environ["MASTER_ADDR"], port + 1)
    except (KeyError, ValueError) as error:
        raise TrainerError(f"torchrun's environment is incomplete ({error}): start with torchrun") from None
    if cluster.leads:
        _listen_for_followers(cluster)
    return cluster


def follow(cluster: TorchrunGroup) -> None:
    """Run this machine's workers for each of the leader's engines. Blocks until the leader has exited."""
    leader = _wait_for_leader(cluster)
    try:
        while True:
            with leader, leader.makefile("rb") as stream:
                request = messages.read(stream)
            if not isinstance(request, StartWorkers):
                raise ValueError("not a request for workers")
            _run_workers(cluster, request)
            leader = _connect(cluster.host, cluster.port)
    except (EOFError, ConnectionError):
        return
    except (OSError, ValueError) as error:
        raise TrainerError(
            f"cannot work for the first machine, {cluster.host}:{cluster.port} ({error}): check its log"
        ) from None


async def accept_workers(cluster: TorchrunGroup, per_machine: int, threads: int | None) -> list[Streams]:
    """Connections to the followers' workers, in rank order."""
    loop, found = asyncio.get_running_loop(), dict[int, Streams]()
    ranks = range(per_machine, per_machine * cluster.machines)

    async def identify(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with suppress(EOFError, OSError):
            rank = int.from_bytes(await asyncio.wait_for(reader.readexactly(4), _CONNECT_SECONDS), "little")
        if rank is not None and rank in ranks and rank not in found:
            _set_keepalive(writer.get_extra_info("socket"))
            found[rank] = reader, writer
        else:
            writer.close()

    listener = listen(cluster.host)
    server = await asyncio.start_server(identify, sock=listener)
    request = b"".join(messages.encode(StartWorkers(listener.getsockname()[1], per_machine, threads)))
    try:
        async with asyncio.timeout(_JOIN_SECONDS):
            while len(found) < len(ranks):
                with suppress(OSError):  # no follower is waiting yet, or the one that was has gone
                    follower, _ = _listen_for_followers(cluster).accept()
                    with follower:
                        follower.setblocking(False)
                        await loop.sock_sendall(follower, request)
                    continue
                await asyncio.sleep(_POLL_SECONDS)
    except BaseException as error:
        for _, writer in found.values():
            writer.close()
        if not isinstance(error, TimeoutError):
            raise
        raise EngineCrashed(
            f"only {len(found)} of the other machines' {len(ranks)} workers connected: check that they reach "
            f"{cluster.host} on every port"
        ) from None
    finally:
        server.close()
    return [found[rank] for rank in ranks]


def listen(host: str, port: int = 0) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise TrainerError(
            f"cannot listen on {host}:{port} ({error}): check torchrun's --master-addr and --master-port"
        ) from None


@cache
def _listen_for_followers(cluster: TorchrunGroup) -> socket.socket:
    listener = listen(cluster.host, cluster.port)
    listener.setblocking(False)
    return listener


def _wait_for_leader(cluster: TorchrunGroup) -> socket.socket:
    deadline = time.monotonic() + _JOIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            return _connect(cluster.host, cluster.port)
        time.sleep(_POLL_SECONDS)
    raise TrainerError(f"the first machine does not answer on {cluster.host}:{cluster.port}: check its log")


def _run_workers(cluster: TorchrunGroup, request: StartWorkers) -> None:
    workers, processes = request.workers, []
    environment = worker_environment(workers, request.threads, leader=cluster.host)
    try:
        for rank in range(cluster.machine * workers, (cluster.machine + 1) * workers):
            channel = _connect(cluster.host, request.port)
            channel.sendall(rank.to_bytes(4, "little"))
            processes.append(ChildProcess(WORKER_MODULE, [channel], environment))
        while all(process.running for process in processes):
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.stop()


def _connect(host: str, port: int) -> socket.socket:
    connection = socket.create_connection((host, port), timeout=_CONNECT_SECONDS)
    connection.settimeout(None)
    _set_keepalive(connection)
    return connection


def _set_keepalive(connection: socket.socket) -> None:
    """Fail within a minute when the other machine loses power or its link."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 60_000}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
