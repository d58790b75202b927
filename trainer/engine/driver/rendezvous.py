"""One client on several machines, started by torchrun with one process on each.

The first machine leads: it runs the engine, and listens one port above MASTER_PORT for as long as it lives.
The others wait there. Each engine that opens invites them to start workers, which connect straight to it.
"""

import asyncio
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from trainer.engine import messages
from trainer.engine.driver.process import WorkerProcess, worker_environment
from trainer.engine.errors import EngineCrashed
from trainer.engine.messages import Message
from trainer.errors import TrainerError

_PATIENCE_SECONDS = 300
_GREETING_SECONDS = 10
_POLL_SECONDS = 0.1

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Cluster:
    machine: int
    machines: int
    host: str  # the leader's
    port: int

    @property
    def leads(self) -> bool:
        return self.machine == 0


def join_cluster() -> Cluster | None:
    """This process's place under torchrun, or None on a single machine.

    Call it first thing: the leader starts listening here, so that followers notice its exit however early.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if os.environ.get("LOCAL_WORLD_SIZE") != "1":
        raise TrainerError("each machine starts its own workers: run torchrun with --nproc-per-node 1")
    try:
        machine, machines, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        cluster = Cluster(machine, machines, os.environ["MASTER_ADDR"], port + 1)
    except (KeyError, ValueError) as error:
        raise TrainerError(f"torchrun's environment is incomplete ({error}): start with torchrun") from None
    if cluster.leads:
        _lobby(cluster)
    return cluster


def follow(cluster: Cluster) -> None:
    """Lend this machine's devices to the leader's engines, and return when the leader has exited. Blocks."""
    lobby = _await_leader(cluster)
    try:
        while True:
            with lobby, lobby.makefile("rb") as stream:
                invitation = messages.read(stream)
            _serve(cluster, **invitation.fields)
            lobby = _connect(cluster.host, cluster.port)
    except (EOFError, ConnectionError):
        return
    except (OSError, ValueError) as error:
        raise TrainerError(
            f"cannot work for the first machine, {cluster.host}:{cluster.port} ({error}): check its log"
        ) from None


async def invite(cluster: Cluster, per_machine: int, threads: int | None) -> list[Streams]:
    """Connections to the followers' workers, in rank order."""
    loop, found = asyncio.get_running_loop(), dict[int, Streams]()
    ranks = range(per_machine, per_machine * cluster.machines)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with suppress(EOFError, OSError):
            rank = int.from_bytes(await asyncio.wait_for(reader.readexactly(4), _GREETING_SECONDS), "little")
        if rank is not None and rank in ranks and rank not in found:
            _notice_silence(writer.get_extra_info("socket"))
            found[rank] = reader, writer
        else:
            writer.close()

    door = listen(cluster.host)
    server = await asyncio.start_server(greet, sock=door)
    invitation = Message(
        "invite", {"port": door.getsockname()[1], "workers": per_machine, "threads": threads}
    )
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while len(found) < len(ranks):
                with suppress(OSError):  # nobody waits in the lobby yet, or the one who did has left
                    follower, _ = _lobby(cluster).accept()
                    with follower:
                        follower.setblocking(False)
                        await loop.sock_sendall(follower, b"".join(invitation.frames()))
                    continue
                await asyncio.sleep(_POLL_SECONDS)
    except BaseException as error:
        for _, writer in found.values():
            writer.close()
        if not isinstance(error, TimeoutError):
            raise
        raise EngineCrashed(
            f"only {len(found)} of the other machines' {len(ranks)} workers came: check that they reach "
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
def _lobby(cluster: Cluster) -> socket.socket:
    lobby = listen(cluster.host, cluster.port)
    lobby.setblocking(False)
    return lobby


def _await_leader(cluster: Cluster) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            return _connect(cluster.host, cluster.port)
        time.sleep(_POLL_SECONDS)
    raise TrainerError(f"the first machine does not answer on {cluster.host}:{cluster.port}: check its log")


def _serve(cluster: Cluster, port: int, workers: int, threads: int | None) -> None:
    environment = worker_environment(workers, threads, leader=cluster.host)
    processes = []
    try:
        for rank in range(cluster.machine * workers, (cluster.machine + 1) * workers):
            channel = _connect(cluster.host, port)
            channel.sendall(rank.to_bytes(4, "little"))
            processes.append(WorkerProcess([channel], environment))
        while all(process.running for process in processes):
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.stop()


def _connect(host: str, port: int) -> socket.socket:
    connection = socket.create_connection((host, port), timeout=_GREETING_SECONDS)
    connection.settimeout(None)
    _notice_silence(connection)
    return connection


def _notice_silence(connection: socket.socket) -> None:
    """Fail within a minute when the other machine loses power or its link."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 60_000}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
