"""Serves a user's engine to its worker. The class runs on the main thread, one call at a time."""

import argparse
import asyncio
import hmac
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec
from aiohttp import web

from rollout_service import wire
from rollout_service.engines.api import KEY_VARIABLE
from rollout_service.engines.tensors.user_engine import ARGS_VARIABLE, UserEngine
from rollout_service.errors import ConfigError, describe
from rollout_service.usercode.loading import import_path

MAX_REQUEST_BYTES = 2**25  # twice the largest row
_Call = tuple[Callable[[], bytes], Future[bytes]]


def _application(engine: UserEngine, key: str, calls: queue.SimpleQueue[_Call]) -> web.Application:
    def generate(body: dict[str, Any]) -> bytes:
        return wire.encode(engine.generate(msgspec.convert(body["row"], wire.Row), body["seed"], body["args"]))

    def load(body: dict[str, Any]) -> bytes:
        engine.instance.load(body["model_path"])
        return b"{}"

    def release_memory(body: dict[str, Any]) -> bytes:
        if hasattr(engine.instance, "release_memory"):
            engine.instance.release_memory(body["released"])
        return b"{}"

    async def answer(request: web.Request) -> web.Response:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), key.encode()):
            raise web.HTTPUnauthorized
        if request.method == "GET":  # /health and /server_info
            return web.json_response({})
        body = await request.json()
        action = actions[request.match_info["route"]]
        done = Future[bytes]()
        calls.put((lambda: action(body), done))
        try:
            return web.Response(body=await asyncio.wrap_future(done))
        except Exception as error:
            traceback.print_exception(error)
            return web.Response(status=400, text=describe(error))

    actions = {"generate": generate, "update_weights_from_disk": load, "release_memory": release_memory}
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.route("*", "/{route}", answer)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model-path", "--port", "--kind"):
        parser.add_argument(flag, required=True)
    flags = parser.parse_args()
    sys.path += import_path()
    try:
        engine = UserEngine(flags.kind, flags.model_path, json.loads(os.environ[ARGS_VARIABLE]))
    except ConfigError as error:
        sys.exit(f"engine.kind: {error}")
    calls = queue.SimpleQueue[_Call]()
    loop = asyncio.new_event_loop()
    app = _application(engine, f"Bearer {os.environ[KEY_VARIABLE]}", calls)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", int(flags.port)).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    while True:
        call, done = calls.get()
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(call())
            except Exception as error:
                done.set_exception(error)


main()
