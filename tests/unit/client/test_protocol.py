"""A client or a command that meets a service of another release."""

import asyncio
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_service import RolloutError, connect
from rollout_service.cli import export, operate
from rollout_service.protocol import PROTOCOL_HEADER

USERS = {
    "connect": connect,
    "export": lambda url: export.consume(url, None, with_rejected=False, last_step=math.inf),
    "status": operate.status,
    "steer": lambda url: operate.steer(url, [("easy", 1.0)], []),
    "add-rows": lambda url: operate.add_rows(url, __file__, None),
    "add-engine": lambda url: operate.add_engine(url, None),
    "drain-engine": lambda url: operate.drain_engine(url, 0),
}


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("headers", [{}, {PROTOCOL_HEADER: "999"}], ids=["older", "newer"])
async def test_a_service_of_another_protocol_is_refused_before_it_is_changed(headers, user):
    methods = set()

    async def answer(request):
        methods.add(request.method)
        return web.json_response({}, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{_:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server, asyncio.timeout(10):
        with pytest.raises(RolloutError, match="Install the same release"):
            await asyncio.to_thread(USERS[user], str(server.make_url("")))
    assert methods == {"GET"}
