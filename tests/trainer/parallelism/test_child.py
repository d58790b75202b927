import os
import signal

import pytest

from trainer.errors import TrainerError
from trainer.parallelism import Pins, child
from trainer.parallelism.child import ChildFailed, call_in_child


def test_the_result_comes_from_another_process_whatever_it_prints():
    assert call_in_child(os.getpid) != os.getpid()
    assert call_in_child(os.write, 1, b"no newline") == 10


def test_a_trainer_error_is_raised_in_the_caller():
    with pytest.raises(TrainerError, match="-7"):
        call_in_child(Pins, -7)


@pytest.mark.parametrize(("call", "cause"), [((divmod, 1, 0), "ZeroDivisionError"), ((os._exit, 3), "3")])
def test_a_crash_is_reported_with_its_cause(call, cause):
    with pytest.raises(ChildFailed, match=cause):
        call_in_child(*call)


def test_a_child_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(child, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(ChildFailed, match=r"0\.1 s"):
        call_in_child(signal.pause)
