"""The status page's routes, for a service and for `rollout-service view`. They are private to the page."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from aiohttp import web

from rollout_service.history import browse
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.reader import RunHistory
from rollout_service.server.answers import Handler, guarded, json_answer
from rollout_service.server.credentials import Credentials
from rollout_service.server.overview import Overview

POLL_SECONDS = 1  # The server sets the pace, since browsers slow down the timers of a hidden tab.
SHOWN_CHANGES = 200  # the latest, since a curriculum may make some at every step
_USERS_NAMES = re.compile(r"(^|/)(rejected|score)/")
_SAMPLE_VIEWS = (
    ("groups", browse.groups, browse.GroupsQuery),
    ("group", browse.group, browse.GroupQuery),
    ("prompts", browse.prompts, browse.PromptsQuery),
    ("prompt", browse.prompt, browse.PromptQuery),
)
_FOLDER = Path(__file__).with_name("page")
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}


class StatusPage:
    """Serves the status page's files and data. `history` is None if the run keeps none."""

    def __init__(self, overview: Callable[[], Overview], history: HistoryFolder | None) -> None:
        self._overview = overview
        self._history = history
        self._readers = ThreadPoolExecutor(2, "page")  # few, which bounds what a crowd of readers can cost
        self.polled_at = -math.inf  # when a browser last asked

    def routes(self, credentials: Credentials) -> list[web.RouteDef]:
        """Returns the page's routes. Any text of a prompt or a sample needs the token."""

        async def overview(request: web.Request) -> web.Response:
            current = self._overview()
            return json_answer(current if credentials.admit(request) else current.redacted())

        async def poll(request: web.Request) -> web.Response:
            self.polled_at = time.monotonic()
            if "wait" in request.query:
                await asyncio.sleep(POLL_SECONDS)
            current = self._overview()
            revision = await asyncio.to_thread(self._history.revision) if self._history else None
            unlocked = credentials.admit(request)
            shown = current if unlocked else current.redacted()
            return json_answer({"overview": shown, "revision": revision, "unlocked": unlocked})

        files = [web.get(f"/page/{path.relative_to(_FOLDER)}", _file(path)) for path in _FOLDER.rglob("*.*")]
        routes = [web.get("/", _file(_FOLDER / "index.html")), *files]
        routes += [web.get("/page/overview", overview), web.get("/page/poll", poll)]
        if history := self._history:

            async def curves(request: web.Request) -> web.StreamResponse:
                read = _curves if credentials.admit(request) else _public_curves
                return await self._handler(history, read, browse.NoQuery)(request)

            routes.append(web.get("/page/curves", guarded(curves, credentials=None)))
            for name, reader, kind in _SAMPLE_VIEWS:
                routes.append(web.get(f"/page/{name}", guarded(self._handler(history, reader, kind), credentials)))
        return routes

    def _handler(self, history: HistoryFolder, read: Callable[[HistoryFolder, Any], object], kind: type) -> Handler:
        def answer(query: object) -> web.Response:
            with history.errors():
                response = json_answer(read(history, query))
            pa.default_memory_pool().release_unused()  # or each thread would keep the most that it has ever needed
            return response

        async def handle(request: web.Request) -> web.Response:
            query: object = msgspec.convert(dict(request.query), kind, strict=False)
            return await asyncio.get_running_loop().run_in_executor(self._readers, answer, query)

        return handle


def _curves(history: HistoryFolder, query: browse.NoQuery) -> dict[str, Any]:
    changes = RunHistory(history).changes()
    if len(changes):
        changes = changes.filter(pc.field("number") > changes["number"][-1].as_py() - SHOWN_CHANGES)
    return browse.curves(history, query) | {"changes": changes.to_pylist()}


def _public_curves(history: HistoryFolder, query: browse.NoQuery) -> object:
    """Returns the curves without those named after a filter's reason or a score, since a name may quote a sample."""
    curves = _curves(history, query)
    steps = {name: values for name, values in curves["steps"].items() if not _USERS_NAMES.search(name)}
    return curves | {"steps": steps}


def _file(path: Path) -> Handler:
    async def handle(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(path, headers=_HEADERS)

    return handle
