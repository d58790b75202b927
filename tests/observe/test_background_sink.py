"""No sink may block the node or stop it."""

import errno
import re
import subprocess
import threading

from chain_client.node import events
from chain_client.observe.background_sink import BACKLOG, background_sink
from tests.observe.fake_node import TIMEOUT, FakeNode
from tests.observe.sample_events import sample_events


def test_a_stalled_consumer_loses_the_overflow_and_says_so():
    stalled, go_on, got, warnings = threading.Event(), threading.Event(), [], []

    def consume(items):
        for item in items:
            got.append(item)
            stalled.set()
            go_on.wait()

    with background_sink("the pipe", consume, warnings.append) as put:
        put(0)
        stalled.wait()
        for number in range(1, BACKLOG + 8):
            put(number)
        go_on.set()
    assert got == list(range(BACKLOG + 1))
    (warning,) = warnings
    assert "the pipe" in warning
    assert " 7 " in warning


def test_a_failure_is_one_warning_that_quotes_only_an_os_error():
    warnings = []
    for error in (OSError(errno.ENOSPC, "No space left"), ValueError("bad key s3cret")):

        def consume(items, error=error):
            raise error

        with background_sink("it", consume, warnings.append) as put:
            put(1)
    full_disk, bug = warnings
    assert "No space left" in full_disk
    assert "ValueError" in bug
    assert "s3cret" not in bug


def test_a_sink_that_raises_is_reported_once_and_spares_the_others(observer):
    observer.sinks.insert(0, lambda event: 1 / 0)
    for step in (1, 2):
        observer(events.Witnessed(step))
    warning, *others = observer.events
    assert "ZeroDivisionError" in warning.message
    assert others == [events.Witnessed(1), events.Witnessed(2)]
    assert observer.status.witnesses_landed == 2


def test_a_pipe_that_is_not_read_and_then_closed_costs_only_its_own_lines(tmp_path):
    node, reported = FakeNode(), sample_events(400)
    command = [*node.command, "--logs", "json", "--write-log", tmp_path / "log"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, pass_fds=[node.descriptor], **pipes) as process:
        try:
            node.report(*reported)  # several times what the pipe holds
            process.stdout.close()
            assert re.match("warning: .*Broken pipe", process.stderr.readline())
            node.report(*reported)
            node.end()
            assert process.wait(TIMEOUT) == 0
            assert process.stderr.read() == ""
        finally:
            process.kill()
    assert len((tmp_path / "log").read_text().splitlines()) == 2 * len(reported)
