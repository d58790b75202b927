"""Keeping the run moving and our place in it: the loops that tick and join."""

import asyncio
from collections.abc import Callable

from chain_client.chain.clock import ChainClock
from chain_client.concurrency import unless
from chain_client.node.onchain.transactions import TxSubmitter
from chain_client.node.status import RunStateCache
from chain_client.protocol.liveness import join_is_due, tick_could_hurt, tick_time
from chain_client.protocol.state import NodeIdentity

_GRACE_SECONDS = 2.0  # real ones, since it is a transaction or a process that we wait for
_QUICKEST_RETRY = 0.02
_SLOWEST_RETRY = 5.0


async def keep_ticking(
    view: RunStateCache, me: bytes, clock: ChainClock, postman: TxSubmitter, is_busy: Callable[[], bool]
) -> None:
    """A busy client leaves the tick to others, rather than cut its own work short."""

    async def tick_from(moment: float) -> None:
        await clock.sleep_until(moment)
        await view.changed.until(lambda: not tick_could_hurt(view.state, me), _GRACE_SECONDS)
        pause = max(0.5 / clock.rate, _QUICKEST_RETRY)
        while True:
            if not is_busy():
                await postman.tick()  # an early one succeeds and changes nothing
                pause = min(1.5 * pause, _SLOWEST_RETRY)
            await asyncio.sleep(pause)

    while True:
        moment = tick_time(view.state, me)
        moved = view.changed.until(lambda: tick_time(view.state, me) != moment)  # noqa: B023 - awaited here
        await (moved if moment is None else unless(tick_from(moment), moved))


async def keep_joining(
    view: RunStateCache, me: NodeIdentity, postman: TxSubmitter, is_willing: Callable[[], bool]
) -> None:
    def is_due() -> bool:
        return join_is_due(view.state, me) and is_willing()

    while True:
        await view.changed.until(is_due)
        await postman.join(me)
        # Our view of the account can lag behind the confirmation.
        await view.changed.until(lambda: not is_due(), _SLOWEST_RETRY)
