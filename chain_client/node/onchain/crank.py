"""The loops that tick the coordinator, which moves on only when someone does, and that join each epoch."""

import asyncio
from collections.abc import Callable

from chain_client.concurrency import Signal, backoff, unless
from chain_client.node.interfaces import Clock
from chain_client.node.onchain.transactions import TxSubmitter
from chain_client.node.status import RunStateCache
from chain_client.protocol.state import NodeIdentity
from chain_client.protocol.tick_and_join import join_is_due, tick_could_hurt, tick_time

_GRACE_SECONDS = 2.0  # real ones, since it is a transaction or a process that we wait for
_QUICKEST_RETRY = 0.02
_SLOWEST_RETRY = 5.0


async def keep_ticking(
    latest: RunStateCache, me: bytes, clock: Clock, submitter: TxSubmitter, is_busy: Callable[[], bool]
) -> None:
    """A busy client leaves the tick to others, rather than cut its own work short."""

    async def tick_from(moment: float) -> None:
        await clock.sleep_until(moment)
        await latest.changed.until(lambda: not tick_could_hurt(latest.state, me), _GRACE_SECONDS)
        pauses = backoff(max(0.5 / clock.rate, _QUICKEST_RETRY), _SLOWEST_RETRY, factor=1.5)
        pause = next(pauses)
        while True:
            if not is_busy():
                await submitter.tick()  # an early one succeeds and changes nothing
                pause = next(pauses)
            await asyncio.sleep(pause)

    while True:
        moment = tick_time(latest.state, me)
        moved = latest.changed.until(lambda: tick_time(latest.state, me) != moment)  # noqa: B023 - awaited here
        await (moved if moment is None else unless(tick_from(moment), moved))


async def keep_joining(
    latest: RunStateCache,
    me: NodeIdentity,
    submitter: TxSubmitter,
    wants_to_join: Callable[[], bool],
    changed: Signal,
) -> None:
    """`changed` fires when the account or the answer of `wants_to_join` may have changed."""

    def is_due() -> bool:
        return join_is_due(latest.state, me) and wants_to_join()

    while True:
        await changed.until(is_due)
        await submitter.join(me)
        # Our view of the account can lag behind the confirmation.
        await changed.until(lambda: not is_due(), _SLOWEST_RETRY)
