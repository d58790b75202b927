"""Calling a function in a child process, so that the planner's own process never imports torch."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from trainer.errors import TrainerError

T = TypeVar("T")

TIMEOUT_SECONDS = 120


class ChildFailed(Exception):
    """The child crashed or timed out. The message gives the cause."""


def call_in_child(function: Callable[..., T], *arguments: object) -> T:
    """Returns the function's result, or raises its `TrainerError`."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child._serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    call = pickle.dumps((function, arguments))
    try:
        child = subprocess.run(
            command, input=call, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"no answer within {TIMEOUT_SECONDS} s") from None
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildFailed(f"{last_line!r:.200}" if last_line else f"exit status {child.returncode}")
    result = pickle.loads(bytes.fromhex(child.stdout.splitlines()[-1].decode()))
    if isinstance(result, TrainerError):
        raise result
    return cast(T, result)


def _serve() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except TrainerError as error:
        result = error
    print(f"\n{pickle.dumps(result).hex()}")  # a line of its own, since libraries may print too
