import asyncio

import pytest

from chain_client.concurrency import background, in_daemon_thread, unless


async def fail():
    raise KeyError("mine")


async def test_a_background_failure_ends_the_block_as_itself():
    with pytest.raises(KeyError, match="mine"):
        async with background(fail()):
            await asyncio.Event().wait()


async def test_background_work_ends_with_the_block():
    async with background() as tasks:
        endless = tasks.start(asyncio.Event().wait())
    assert endless.cancelled()


async def test_unless_gives_the_result_only_if_the_work_ends_first():
    assert await unless(asyncio.sleep(0, "done"), asyncio.Event().wait()) == "done"
    assert await unless(asyncio.Event().wait(), asyncio.sleep(0)) is None


async def test_a_daemon_thread_passes_on_results_and_errors():
    assert await in_daemon_thread(int, "7") == 7
    with pytest.raises(ValueError, match="seven"):
        await in_daemon_thread(int, "seven")
