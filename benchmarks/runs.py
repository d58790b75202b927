"""What the benchmarks of whole runs share: the tests' stage, outside pytest."""

import tempfile
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from tests.conftest import USER_SETTINGS, running_network
from tests.e2e import harness


@contextmanager
def testbed(speed):
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as folder,
        running_network("embedded", speed) as network,
    ):
        patch.setattr(harness, "PATIENCE", 3600)
        patch.setenv("XDG_CACHE_HOME", folder)  # so that no probe from here corrects a real plan
        for name in USER_SETTINGS:
            patch.delenv(name, raising=False)
        with closing(harness.Testbed(network, Path(folder))) as built:
            yield built


def moment(event):
    return datetime.fromisoformat(event["time"]).timestamp()


def processes(client):
    """The node, then its worker."""
    return psutil.Process(client.process.pid), client.workers()[0]


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])
