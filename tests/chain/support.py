"""Wallets and runs on a local network, and a relay in front of it that can misbehave."""

import asyncio
import base64
import secrets
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
from aiohttp import web
from solders.keypair import Keypair
from solders.transaction import Transaction

from chain_client.chain.programs.authorizer import find_authorization
from chain_client.chain.programs.run_admin import create_run
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import Sender, airdrop
from chain_client.protocol.bloom import Bloom
from chain_client.protocol.state import NodeIdentity, RunState, Witness, WitnessMetadata, WitnessProof
from chain_client.runfile.reader import read_run_file

RUN_FILE = Path(__file__).parents[1] / "runfile" / "run.toml"
SAMPLE = read_run_file(RUN_FILE)
API_KEY = "s3cr3t-api-key"


def fresh_id():
    return f"run-{secrets.token_hex(6)}"


def signature_of(encoded):
    return Transaction.from_bytes(base64.b64decode(encoded)).signatures[0]


def identity(sender):
    return NodeIdentity(bytes(sender.payer.pubkey()), bytes(32))


async def funded(connection, sol=5):
    sender = Sender(connection, Keypair())
    await airdrop(connection, sender.payer.pubkey(), int(sol * 10**9))
    return sender


async def new_run(owner, open_to_all=True, start=True, **config):
    settings = replace(SAMPLE.config, **config)
    return (
        await create_run(owner, fresh_id(), settings, SAMPLE.model, open_to_all=open_to_all, start=start)
    ).run


async def earn(run, client, enough=lambda state: state.coordinator.progress.epoch):
    """Join, and witness each round with empty filters, until the first epoch has paid."""
    me, witness = client.payer.pubkey(), Witness(WitnessProof(0, 0, 1), Bloom(), Bloom(), bytes(32))
    if (await run.read()).state.clients_state.find(bytes(me)) is None:
        grant = await find_authorization(run.connection, run.join_authority, me)
        await client.send([run.join(identity(client), grant)])
    async with asyncio.timeout(120):
        while not enough(state := (await run.read()).state):
            if state.coordinator.run_state is RunState.Warmup:
                await client.send([run.warmup_witness(me, witness)])
            elif state.coordinator.run_state is RunState.RoundTrain:
                await client.send([run.witness(me, witness, WitnessMetadata(1, 0, 0, 0, 0))])
            else:
                await asyncio.sleep(0.2)
                await client.send([run.tick(me)])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Relay:
    """`tamper[method]` is a list of coroutines, each of which answers one request in the network's place."""

    def __init__(self, network, session):
        self.network, self.session = network, session
        self.tamper, self.calls, self.sent, self.requests = {}, Counter(), [], []
        self.down = self.refuses_sockets = self.refuses_zstd = False
        self.sockets, self.muted = [], []
        self.reply_bytes = self.notification_bytes = 0

    async def forward(self, request):
        async with self.session.post(self.network.rpc_url, json=request) as reply:
            self.reply_bytes += len(await reply.read())
            return await reply.json()

    async def http(self, incoming):
        request = await incoming.json()
        self.calls[request["method"]] += 1
        self.requests.append(request)
        if request["method"] == "sendTransaction":
            self.sent.append(request["params"][0])
        if self.down:
            return web.Response(status=503)
        if self.refuses_zstd and "zstd" in str(request):
            return web.json_response(await NO_ZSTD(request))
        queued = self.tamper.get(request["method"])
        reply = await (queued.pop(0) if queued else self.forward)(request)
        return web.json_response(reply) if isinstance(reply, dict) else reply

    async def websocket(self, incoming):
        if self.down or self.refuses_sockets:
            return web.Response(status=503)
        near = web.WebSocketResponse()
        await near.prepare(incoming)
        async with self.session.ws_connect(self.network.ws_url) as far:
            request = await near.receive_json()
            if self.refuses_zstd and "zstd" in str(request):
                await near.send_json(await NO_ZSTD(request))
                request = await near.receive_json()
            await far.send_json(request)
            await near.send_str(await far.receive_str())
            self.sockets.append(near)
            passing = asyncio.create_task(self._pass_on(far, near))
            await near.receive()
            passing.cancel()
        return near

    async def _pass_on(self, far, near):
        async for message in far:
            if not any(near is socket for socket in self.muted):
                self.notification_bytes += len(message.data)
                await near.send_str(message.data)


@asynccontextmanager
async def relayed(network):
    """A relay, and a connection through it whose URLs hold an API key."""
    async with aiohttp.ClientSession() as session:
        relay, app = Relay(network, session), web.Application()
        app.add_routes([web.post("/", relay.http), web.get("/", relay.websocket)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        address = f"127.0.0.1:{runner.addresses[0][1]}/?api-key={API_KEY}"
        try:
            async with Connection(Endpoint.parse(f"http://{address}", f"ws://{address}")) as relay.connection:
                yield relay
        finally:
            await runner.cleanup()


def result(value):
    async def answer(request):
        return {"jsonrpc": "2.0", "id": request["id"], "result": value}

    return answer


def refusal(code, message, data=None):
    async def answer(request):
        error = {"code": code, "message": message, "data": data}
        return {"jsonrpc": "2.0", "id": request["id"], "error": error}

    return answer


def response(**options):
    async def answer(_):
        return web.Response(**options)

    return answer


NO_ZSTD = refusal(-32602, "Invalid params: unknown variant `base64+zstd`")
