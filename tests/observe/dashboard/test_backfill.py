"""The backfill, with its requests counted by a relay in front of the RPC."""

import asyncio

import pytest
from solders.keypair import Keypair

from chain_client.chain.rpc.history import signature_page
from chain_client.observe.dashboard import backfill
from tests.chain.pools import OpenPool
from tests.chain.support import refusal, response, result, until
from tests.observe.dashboard.support import ScriptedRun, open_dashboard

LOSSES = [5.0, 4.5, 4.0, 3.5, 3.25, 3.0]


@pytest.fixture
async def scripted(owner):
    return await (await (await ScriptedRun.create(owner)).begin()).train(*LOSSES)


@pytest.fixture
def small_pages(monkeypatch):
    for name in ("NEWEST_PAGE", "OLDER_PAGE", "_BATCH"):
        monkeypatch.setattr(backfill, name, 3)


def fetched(relay):
    return [request["params"][0] for request in relay.requests if request["method"] == "getTransaction"]


async def all_signatures(scripted):
    page = await signature_page(scripted.owner.connection, scripted.run.account_address, 1000)
    return [str(entry.signature) for entry in page]


async def test_each_is_fetched_once_newest_first_and_never_after_a_restart(
    scripted, relay, file, monkeypatch
):
    monkeypatch.setattr(backfill, "_BATCH", 1)
    async with open_dashboard(relay.connection, file) as dashboard:
        first = await dashboard.history(scripted, len(LOSSES))
    assert first["charts"]["loss"]["value"] == LOSSES
    assert fetched(relay) == await all_signatures(scripted)

    relay.requests.clear()
    async with open_dashboard(relay.connection, file) as dashboard:
        assert await dashboard.history(scripted, len(LOSSES)) == first
    assert not fetched(relay)
    assert "before" not in str(relay.requests)


@pytest.mark.usefixtures("small_pages")
async def test_an_interrupted_backfill_leaves_no_gap(scripted, relay, file):
    relay.tamper["getTransaction"] = [relay.forward] * 3 + [response(status=503)] * 1000
    async with open_dashboard(relay.connection, file) as dashboard:
        await dashboard.until("history", lambda reply: reply["trouble"], id=scripted.id)
    already = fetched(relay)[:3]

    # More than a page lands meanwhile, so there is a gap at each end of what is stored.
    await scripted.train(2.75, 2.5, 2.25)
    relay.tamper.clear()
    relay.requests.clear()
    async with open_dashboard(relay.connection, file) as dashboard:
        history = await dashboard.history(scripted, len(LOSSES) + 3)
    assert history["charts"]["loss"]["value"] == [*LOSSES, 2.75, 2.5, 2.25]
    assert sorted(already + fetched(relay)) == sorted(await all_signatures(scripted))


async def test_a_transaction_that_the_rpc_withholds_is_asked_for_again(scripted, relay, dashboard):
    relay.tamper["getTransaction"] = [result(None), refusal(-32011, "not available"), result(None)]
    assert (await dashboard.history(scripted, len(LOSSES)))["charts"]["loss"]["value"] == LOSSES
    assert not relay.tamper["getTransaction"]


async def test_history_that_the_rpc_has_pruned_is_partial(scripted, relay, dashboard, monkeypatch):
    monkeypatch.setattr(backfill, "NEWEST_PAGE", 1)
    forward = relay.forward
    relay.forward = lambda request: (result([]) if "before" in str(request) else forward)(request)
    assert (await dashboard.history(scripted, 1, "partial"))["charts"]["step"] == [len(LOSSES)]
    assert str(relay.requests).count("before") == 1


async def test_history_is_fetched_only_while_a_viewer_asks_for_it(scripted, relay, dashboard, monkeypatch):
    await dashboard.found("runs")
    await dashboard.found("run", id=scripted.id)
    assert not relay.calls["getSignaturesForAddress"]

    def is_working():
        return any("Backfill" in task.get_coro().__qualname__ for task in asyncio.all_tasks())

    await dashboard.found("history", id=scripted.id)
    assert is_working()
    monkeypatch.setattr(backfill, "LINGER_SECONDS", 0)
    await dashboard.found("history", id=scripted.id)
    await until(lambda: not is_working())


async def test_requests_do_not_grow_with_viewers(scripted, relay, tmp_path, rates):
    rates(run_seconds=1000, list_seconds=1000)

    async def look(dashboard):
        await asyncio.gather(
            dashboard.found("runs"), dashboard.found("pools"), dashboard.history(scripted, len(LOSSES))
        )

    counts = []
    for viewers in (1, 20):
        relay.calls.clear()
        async with open_dashboard(relay.connection, tmp_path / f"{viewers}.sqlite3") as dashboard:
            await asyncio.gather(*(look(dashboard) for _ in range(viewers)))
        counts.append(dict(relay.calls))
    assert counts[0] == counts[1]


async def test_an_account_that_is_created_again_starts_a_new_history(owner, dashboard, monkeypatch):
    key = Keypair()
    monkeypatch.setattr("chain_client.chain.programs.run_admin.Keypair", lambda: key)
    old = await (await (await ScriptedRun.create(owner)).begin()).train(9.0, 8.0, 7.0)
    await dashboard.history(old, 3)
    await old.close()
    new = await (await (await ScriptedRun.create(owner, run_id=old.id)).begin()).train(2.0)
    assert new.account == old.account
    assert (await dashboard.history(new, 1))["charts"]["loss"]["value"] == [2.0]


async def test_depositors_are_searched_for_once(owner, relay, file):
    pool = await OpenPool.create(owner)
    wallets = [str((await pool.depositor(amount)).payer.pubkey()) for amount in ("1.5", "4.5")]
    for searches in (True, False):
        relay.calls.clear()
        async with open_dashboard(relay.connection, file) as dashboard:
            found = await dashboard.found("pool", lambda pool: pool["status"] == "complete", index=pool.index)
        ranked = [(each["wallet"], each["deposited"], float(each["share"])) for each in found["depositors"]]
        assert ranked == [(wallets[1], "4.5", 0.75), (wallets[0], "1.5", 0.25)]
        assert (found["index"], found["deposited"], found["unranked"]) == (str(pool.index), "6", "0")
        assert bool(relay.calls["getTransaction"] + relay.calls["getSignaturesForAddress"]) == searches
