import socket

import aiohttp
import pytest
from aiohttp import web

from chain_client.observe.serving import listen, serving


async def test_a_bug_in_a_handler_is_logged_and_a_malformed_request_is_not(caplog):
    async def broken(_):
        raise KeyError("ours")

    app = web.Application()
    app.add_routes([web.get("/", broken)])
    with listen("localhost", 0) as listener:
        async with serving(app, listener) as url, aiohttp.ClientSession() as session:
            assert url.startswith("http://127.0.0.1:")
            for headers, status in [({"Cookie": "a" * 9000}, 400), ({}, 500)]:
                async with session.get(url, headers=headers) as reply:
                    assert reply.status == status
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


def test_a_host_name_that_cannot_be_encoded_is_a_lookup_error():
    with pytest.raises(socket.gaierror):
        listen("a..b", 0)
