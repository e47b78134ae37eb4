"""A client that meets a service of another release."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_service import RolloutError, connect_async
from rollout_service.protocol import PROTOCOL_HEADER


@pytest.mark.parametrize("headers", [{}, {PROTOCOL_HEADER: "999"}], ids=["older", "newer"])
async def test_a_service_of_another_protocol_is_refused_at_once(headers):
    async def status(_):
        return web.json_response({}, headers=headers)

    app = web.Application()
    app.router.add_get("/v1/status", status)
    async with TestServer(app, host="127.0.0.1") as server, asyncio.timeout(10):
        with pytest.raises(RolloutError, match="Install the same release"):
            await connect_async(str(server.make_url("")), token="made-up")
