"""Starting and stopping one worker process."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.errors import TrainerError

_LOG_VARIABLE = "WORKER_LOG"
_TAIL_BYTES = 2048
_DRAIN_SECONDS = 5  # a process that the worker started may still hold its output open


def worker_environment(workers: int, threads: int | None, *, leader: str) -> dict[str, str]:
    """For each of this machine's `workers`. The user's settings win, and OMP_NUM_THREADS caps `threads`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").strip()
    limits = [limit for limit in (threads, int(wanted) if wanted.isdecimal() else None) if limit]
    defaults = {
        "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads starve other clients on the machine
        "KMP_BLOCKTIME": "0",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's own pool does no work here
        "NCCL_RUNTIME_CONNECT": "0",  # take its buffers at the start, while there is room
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    required = {
        "OMP_NUM_THREADS": str(min(limits, default=max(1, cores // workers))),
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
        "HF_HUB_OFFLINE": "1",  # whatever a config says, a worker downloads nothing
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # NCCL's watchdog would end a worker that we only interrupt
    }
    address = _address_towards(leader)
    if ipaddress.ip_address(address).is_loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        required |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    elif name := _interface_with(address):
        # Left alone, gloo advertises the hostname's address: 127.0.1.1 on Debian. NCCL's "=" means exactly.
        defaults |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return defaults | dict(os.environ) | required


def _address_towards(host: str) -> str:
    """Our own address on the route to `host`. Connecting a datagram socket sends nothing."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)
        return str(route.getsockname()[0])


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


class _Output:
    """What a worker prints. Only its end is kept, and all of it is appended to the `log` if one is named."""

    def __init__(self, log: str) -> None:
        try:
            self._log = Path(log or os.devnull).expanduser().open("ab", buffering=0)
        except (OSError, RuntimeError) as error:
            raise TrainerError(f"cannot write the workers' output ({error}): check {_LOG_VARIABLE}") from None
        self._outlet, self.inlet = os.pipe()
        self._tail = b""
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def finish(self) -> str:
        os.close(self.inlet)
        self._thread.join(_DRAIN_SECONDS)
        return self._tail.decode(errors="replace")

    def _drain(self) -> None:
        with self._log:
            while piece := os.read(self._outlet, 1 << 16):
                self._tail = (self._tail + piece)[-_TAIL_BYTES:]
                with suppress(OSError):  # a full disk must not stop training
                    self._log.write(piece)
        os.close(self._outlet)


class WorkerProcess:
    """A worker that serves the first of `sockets`, and exits when that closes. It takes them all over."""

    def __init__(self, sockets: Sequence[socket.socket], environment: Mapping[str, str]) -> None:
        descriptors = [one.fileno() for one in sockets]
        self._output = _Output(environment.get(_LOG_VARIABLE, "").strip())
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "trainer.engine.worker.main", *map(str, descriptors)],
            stdin=subprocess.PIPE,  # never written: it closes when we die, however we do
            stdout=self._output.inlet,
            stderr=self._output.inlet,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,  # Ctrl-C is the parent's to handle, even before the worker can ignore it
        )
        for one in sockets:
            one.close()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> str:
        """Kill and reap the process, and say how it ended. A worker holds nothing that needs saving."""
        self.kill()
        self._process.communicate()
        code = self._process.returncode
        lines = self._output.finish().strip().splitlines()
        if code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        ending = f"died of signal {-code}" if code < 0 else f"exited with {code}"
        return f"{ending} after {lines[-1]!r:.300}" if lines else ending
