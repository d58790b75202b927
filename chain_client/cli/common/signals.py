"""Running a command's coroutine so that a signal cancels it and its cleanup runs."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import typer

T = TypeVar("T")


def run_until_signal(work: Coroutine[Any, Any, T], *, is_normal_end: bool = False) -> T:
    """On SIGINT, SIGTERM or SIGHUP, exits with the shell's code for that signal, or 0 if `is_normal_end`."""
    received: list[int] = []

    async def main() -> T:
        task = asyncio.current_task()
        assert task is not None

        def stop(number: int) -> None:
            if not received:  # a second signal must not interrupt the cleanup
                task.cancel()
            received.append(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup SIGHUP is ignored, and must stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await work

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise typer.Exit(0 if is_normal_end else 128 + received[0]) from None
