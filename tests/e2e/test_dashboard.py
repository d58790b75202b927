"""Chromium, looking at a `chain-client dashboard` process that reads a local network through a proxy."""

import asyncio
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytest_asyncio

from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.observe.dashboard.charts import MOST_POINTS
from chain_client.observe.dashboard.store import Store
from chain_client.protocol.model import HubCheckpoint, Model
from chain_client.protocol.state import CoordinatorProgress, RunMetadata
from chain_client.text import printable
from tests.chain.pools import OpenPool
from tests.chain.support import API_KEY, SAMPLE, funded
from tests.conftest import running_network
from tests.e2e.harness import COMMAND, ENDLESS, PATIENCE, PATIENT, SPEED, Stage, wait_until
from tests.e2e.proxy import Proxy
from tests.observe.dashboard.support import Played

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)

in_browser = pytest.mark.asyncio(loop_scope="module")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def running(*arguments, **options):
    """Ctrl-C is how these commands end."""
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def network(pytestconfig):
    with running_network(pytestconfig.getoption("localnet"), SPEED) as started:
        yield started


@pytest.fixture(scope="module")
def dashboard(network):
    with Proxy(network.rpc_url) as proxy:
        rpc = f"{proxy.url}/?api-key={API_KEY}"
        with running("dashboard", "--rpc", rpc, "--port", 0, "--json", stdout=subprocess.PIPE) as process:
            yield SimpleNamespace(**json.loads(process.stdout.readline()), proxy=proxy)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the PATH")
    async with playwright.async_playwright() as driver:
        launched = await driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield launched
        await launched.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, dashboard):
    """Every test also checks for errors in the console, requests to other hosts, and a leaked API key."""
    opened, errors, urls = await browser.new_page(base_url=dashboard.url), [], []
    opened.set_default_timeout(PATIENCE * 1000)
    opened.on("console", lambda message: message.type == "error" and errors.append(message.text))
    opened.on("pageerror", errors.append)
    opened.on("request", lambda request: urls.append(request.url))
    yield opened
    content = await opened.content()
    await opened.close()
    assert not errors
    assert all(url.startswith(f"{dashboard.url}/") for url in urls)
    assert API_KEY not in content


@pytest_asyncio.fixture(loop_scope="module")
async def owner(network):
    async with Connection(Endpoint.parse(network.rpc_url)) as connection:
        yield await funded(connection)


def loss_chart(page):
    return page.get_by_role("img", name=re.compile("^Loss: "))


async def points(page):
    label = await loss_chart(page).get_attribute("aria-label")
    return int(re.search(r"(\d+) points?", label)[1])


async def expect_points(page, count):
    await expect(loss_chart(page)).to_have_attribute("aria-label", re.compile(f": {count} points?,"))


async def fits_a_phone(page):
    await page.set_viewport_size({"width": 360, "height": 740})
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@in_browser
async def test_the_step_advances_and_the_chart_grows_while_a_client_trains(page, network, tmp_path):
    stage = await asyncio.to_thread(Stage, network, tmp_path)
    await asyncio.to_thread(stage.create_run, 1, ENDLESS, **PATIENT)
    client, loads = await asyncio.to_thread(stage.client), []
    await page.goto("/")
    await page.get_by_role("link", name="tiny", exact=True).click()
    for words in (
        "Waiting for members",
        "0 of the 1 needed",
        "No witness has landed yet",
        "Nobody has joined",
    ):
        await expect(page.locator("main")).to_contain_text(words)
    page.on("load", loads.append)
    await page.get_by_label("Your wallet").fill(str(client.key))
    await expect(page.locator("#clients")).to_contain_text("never joined")

    with closing(stage):
        client.start()
        first_points, first_step = await points(page), int(await page.locator("#step").inner_text())
        picture = await page.locator("#loss canvas").evaluate("canvas => canvas.toDataURL()")
        async with asyncio.timeout(PATIENCE):
            while await points(page) < first_points + 3:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        await expect(page.locator("#step")).not_to_have_text(str(first_step))
        assert int(await page.locator("#step").inner_text()) > first_step
        assert await page.locator("#loss canvas").evaluate("canvas => canvas.toDataURL()") != picture
        await expect(page.locator("#clients")).to_contain_text("This wallet counts in this epoch")
    await expect(page.locator("#time-left")).to_contain_text(re.compile("left|due now|no tick"))
    await expect(page.get_by_label("Your wallet")).to_be_focused()
    assert not loads

    history = (await (await page.request.get("/api/history?id=tiny")).json())["history"]["charts"]
    shown = dict(zip(history["step"], history["loss"]["value"], strict=True))
    assert shown[2] == pytest.approx(client.events("Trained", step=2)[0]["loss"], rel=1e-4)


@in_browser
async def test_html_and_escape_codes_are_shown_as_text(page, owner):
    run_id, name = "../<i>%2e/\x1b[2J&id=#", "<img src=x onerror=alert(1)>\x1b[31m"
    about, repo = "</p><script>alert(1)</script>\x1b]0;title\x07\u202e" + "W" * 200, "javascript:<b>a/b\x9b2J"
    evaluation = "<u onclick=alert(1)>\x1b[0m"
    played = await Played.create(owner, run_id=run_id)
    run, model = played.run, Model(replace(SAMPLE.model.LLM, checkpoint=HubCheckpoint(repo)))
    await owner.send([run.update(metadata=RunMetadata(name, about, 2**64 - 1, 0))])
    await (await played.begin()).pause()
    await owner.send([run.update(model=model), run.set_paused(False)])
    await (await played.begin()).witness(4.0, evals=((evaluation, 0.5),))

    await page.goto("/")
    for text in (name, about):
        await expect(page.locator("main")).to_contain_text(printable(text))
    assert await fits_a_phone(page)
    await page.get_by_role("link", name=printable(run_id)).click()
    for text in (evaluation, repo, run_id, name, about):
        await expect(page.locator("main")).to_contain_text(printable(text))
    await expect(page).to_have_title(f"{printable(run_id)} · chain-client")
    assert await page.locator("main :is(img, script, i, u, a)").count() == 0
    assert await fits_a_phone(page)


@in_browser
async def test_a_missing_loss_an_outage_and_a_closing_each_make_sense(page, owner, dashboard):
    played = await (await (await Played.create(owner)).begin()).train(math.inf)
    main, banner = page.locator("main"), page.get_by_role("alert")
    await page.goto(f"/run?id={played.id}")
    await expect(main).to_contain_text("No witness has reported a usable loss")
    await played.train(4.0, 3.0, math.nan, -math.inf)
    await expect(main).to_contain_text("none since step 3")
    await expect_points(page, 2)
    assert not re.search("NaN|Infinity|∞|undefined|null", await main.inner_text())

    proxy = dashboard.proxy
    proxy.witnesses_left = 0
    try:
        for each in proxy.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        await expect(banner).to_contain_text(re.compile("out of date. The RPC at .* cannot be reached"))
        await expect(page.locator("#time-left")).to_have_count(0)
        assert API_KEY not in await page.content()
        await played.train(2.5)
        assert await points(page) == 2
    finally:
        proxy.witnesses_left = math.inf
    await expect_points(page, 3)
    await expect(banner).to_be_empty()

    await played.close()
    await expect(main).to_contain_text("This run has been closed")
    await expect(page.locator("#transactions")).to_contain_text("Closed")
    assert await points(page) == 3
    await (await (await Played.create(owner, run_id=played.id)).begin()).train(1.5)
    await expect_points(page, 1)


@in_browser
async def test_100_000_witnesses_load_as_a_downsampled_chart(page, owner, dashboard):
    """They are written to the store, since fetching them would take too long."""
    played, steps = await Played.create(owner, total_steps=30_000), 25_000
    await (await played.begin()).pause()
    await owner.send([played.run.update(progress=CoordinatorProgress(1, steps + 1, 0))])
    with closing(Store(Path(dashboard.history))) as store:
        trail = store.trail_of(await owner.connection.genesis_hash(), played.run.account_address)
        numbers = [(10**9 + n, 1 + n // 4, f"signer-{n % 4}") for n in range(4 * steps)]
        with store.transaction() as database:
            database.executemany(
                "INSERT INTO transactions (id, trail, signature, slot, succeeded, edge, unread, signer) "
                "VALUES (?1, ?2, ?3, ?1, 1, 0, 0, ?4)",
                [(row, trail, row.to_bytes(64), signer) for row, _, signer in numbers],
            )
            database.executemany(
                "INSERT INTO witnesses VALUES (?, ?, ?, 1000, 500, 0.5, '{\"arc\": 0.25}')",
                [(row, step, 12 - 10 * step / steps) for row, step, _ in numbers],
            )
    await page.goto(f"/run?id={played.id}")
    await expect(page.locator("#loss")).to_contain_text("Each point is the median of 64 steps")
    await expect(loss_chart(page)).to_have_attribute("aria-label", re.compile(r"with 2\.0\d* at step 25,000"))
    await expect(page.locator(".phase")).to_contain_text("Step 25,001 of 29,999")
    await expect(page.locator(".tiles")).to_contain_text(re.compile("100,00[01]"))
    assert MOST_POINTS / 2 < await points(page) <= MOST_POINTS


@in_browser
async def test_a_pool_ranks_its_depositors(page, owner):
    pool = await OpenPool.create(owner, cap="10000", metadata="<b>GPUs</b>")
    small = await pool.depositor("500.25")
    await pool.depositor("1500.75")
    await page.goto("/")
    await page.get_by_role("link", name=f"Pool {pool.index}").click()
    await page.get_by_label("Your wallet").fill(str(small.payer.pubkey()))
    await expect(page.locator("tbody tr")).to_have_text([re.compile("1,500.7575%"), re.compile("500.2525%")])
    for words in ("<b>GPUs</b>", "2,001 deposited of 10,000", "has deposited 500.25, a share of 25%"):
        await expect(page.locator("main")).to_contain_text(words)
    assert await fits_a_phone(page)


@in_browser
async def test_a_run_that_does_not_exist_yet_appears(browser, owner, dashboard):
    async with await browser.new_page() as page:
        await page.goto(f"{dashboard.url}/run?id=later")
        await expect(page.locator("main")).to_contain_text("There is no such run")
        await Played.create(owner, run_id="later")
        await expect(page.get_by_role("heading", level=1)).to_have_text("later")


def test_a_damaged_history_is_one_line(network, tmp_path):
    for folder in ("chain-client", "Library/Caches/chain-client"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "dashboard.sqlite3").write_text("not a database " * 100)
    done = subprocess.run(
        [*COMMAND, "dashboard", "--rpc", network.rpc_url, "--port", "0"],
        env=os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path)),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"error: the history in \S+ is damaged; delete it, .*\n", done.stderr)


@pytest.mark.slow
def test_the_demo_can_still_be_looked_at_when_it_has_ended():
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running("demo", "--dashboard", "--clients", 1, "--steps", 5, "--json", **options) as demo:
        url = next(line for line in demo.stderr if "is still at" in line).split()[5]

        def steps():
            with urllib.request.urlopen(url.replace("/run", "/api/history")) as reply:
                return json.load(reply)["history"]["charts"]["step"]

        wait_until(lambda: steps() == [1, 2, 3, 4, 5], "the demo's chart")
        assert len(json.loads(demo.stdout.readline())["losses"]) == 5
