import asyncio
from dataclasses import replace

import pytest
from solders.keypair import Keypair

from chain_client.chain.errors import InsufficientFunds, ProgramError
from chain_client.chain.tx.fees import Fees
from chain_client.chain.tx.sender import Sender
from chain_client.protocol import model
from chain_client.protocol.state import CoordinatorProgress, RunMetadata
from tests.chain.support import SAMPLE, funded, new_run, result, until


@pytest.fixture
async def run(owner):
    return await new_run(owner)


@pytest.fixture
def tick(run, owner):
    return [run.tick(owner.payer.pubkey())]


@pytest.fixture
def relayed(relay, owner):
    return Sender(relay.connection, owner.payer)


async def nonce(run):
    return (await run.read()).nonce


async def test_identical_instructions_all_land(run, owner, tick):
    before = await nonce(run)
    signatures = await asyncio.gather(*(owner.send(tick) for _ in range(20)))
    assert len(set(signatures)) == 20
    assert await nonce(run) == before + 20


async def test_the_largest_instruction_fits(owner):
    run = await new_run(owner, start=False)
    files = model.HttpData(model.GcpFiles("b", "d"), model.TokenSize.TwoBytes, model.Seeded(bytes(32)))
    llm = replace(
        SAMPLE.model.LLM,
        checkpoint=model.HubCheckpoint("a/b", "main"),
        data_location=files,
        lr_schedule=model.WarmupStableDecayLR(0.5, 0, 0, 0, 1, 1, 1, 1),
        optimizer=model.AdamWOptimizer((0.5, 0.5), 0, 0, 1),
    )
    parts = {"config": SAMPLE.config, "model": model.Model(llm), "progress": CoordinatorProgress(0, 1, 0)}
    update = run.update(metadata=RunMetadata("n", "d", 1, 1), **parts)
    assert len(update.data) == 954
    await Sender(owner.connection, owner.payer, Fees(price=0)).send([update])
    assert (await run.read()).state.coordinator.llm == llm


async def test_a_refusal_is_named_and_free(run, owner, connection):
    balance = await connection.balance(owner.payer.pubkey())
    with pytest.raises(ProgramError, match="set_paused") as caught:
        await owner.send([run.tick(owner.payer.pubkey()), run.set_paused(False)])
    assert (caught.value.name, caught.value.code) == ("CoordinatorErrorCannotResume", 6018)
    assert await connection.balance(owner.payer.pubkey()) == balance


async def test_a_failure_after_the_simulation_is_named_too(run, relay, relayed):
    relay.tamper["simulateTransaction"] = [result({"value": {"err": None}})]
    with pytest.raises(ProgramError) as caught:
        await relayed.send([run.set_paused(False)])
    assert caught.value.name == "CoordinatorErrorCannotResume"


async def test_an_abort_has_no_name(owner):
    run = await new_run(owner, start=False)
    with pytest.raises(ProgramError, match="update_client_version") as caught:
        await owner.send([run.update_client_version("v" * 97)])
    assert (caught.value.name, caught.value.code) == (None, None)


async def test_too_little_sol(run, connection):
    for poor in (Sender(connection, Keypair()), await funded(connection, sol=0.000891)):
        with pytest.raises(InsufficientFunds, match=f"{poor.payer.pubkey()} .* 0.* 0.0.*airdrop"):
            await poor.send([run.tick(poor.payer.pubkey())])


async def test_a_cancelled_send_leaves_the_sender_usable(run, relay, relayed, tick):
    async def hang(_):
        await asyncio.Event().wait()

    before = await nonce(run)
    relay.tamper["getLatestBlockhash"] = [hang]
    first = asyncio.create_task(relayed.send(tick))
    await until(lambda: relay.calls["getLatestBlockhash"])
    second = asyncio.create_task(relayed.send(tick))
    await until(lambda: relay.calls["simulateTransaction"] == 2)
    first.cancel()
    await second
    assert await nonce(run) == before + 1
