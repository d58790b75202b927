"""Turning a transfer's progress, from any thread, into events."""

import asyncio

from chain_client.node import events
from trainer.models.transfer import Progress, TransferCancelled

_SECONDS_BETWEEN_EVENTS = 1.0


def reporting(what: str, report: events.Report) -> Progress:
    loop, last = asyncio.get_running_loop(), float("-inf")

    def progress(done: int, total: int) -> None:
        nonlocal last
        if done == total or loop.time() - last >= _SECONDS_BETWEEN_EVENTS:
            last = loop.time()
            try:
                loop.call_soon_threadsafe(report, events.Transferring(what, done, total))
            except RuntimeError:  # the loop has closed
                raise TransferCancelled from None

    return progress
