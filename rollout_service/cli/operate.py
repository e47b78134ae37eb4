"""The commands that speak to a running service: `status`, `steer`, `add-rows`, `add-engine` and `drain-engine`."""

import os
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from rollout_service.client.link import Link
from rollout_service.client.sync import Client
from rollout_service.errors import InvalidRequest, StorageError, printable
from rollout_service.history.folder import HistoryFolder
from rollout_service.journal.lock import SERVICE_LOCK, lock
from rollout_service.protocol import AddEngine, DrainEngine
from rollout_service.server.overview import Overview, stored_overview

RECONNECT_SECONDS = 3
_DRAIN_POLL_SECONDS = 0.5


def status(url: str) -> int:
    """Prints what the status page says. Returns 1 if the run has failed, or has stopped before its end."""
    history = HistoryFolder(Path(url))
    has_stopped = os.path.isfile(history.status) and _is_free(Path(url))  # another run may have its address by now
    link = None if has_stopped else _link(url)
    overview = _overview(link) if link else stored_overview(history)
    print(printable("\n".join(_lines(overview))))
    if link and link.page_link and sys.stdout.isatty():  # the token is kept out of logs
        print(f"Page: {link.page_link}")
    return 1 if overview.label in ("failed", "stopped", "not live") else 0


def steer(url: str, ratios: list[tuple[str, float]], limits: list[tuple[str | None, int]]) -> int:
    """Changes sets' mixing ratios and `max_new_tokens`. A limit with no set's name is for all of them."""
    named = {name: tokens for name, tokens in limits if name is not None}
    if not ratios and not limits:
        raise InvalidRequest("There is nothing to change: give --weight or --max-new-tokens.")
    if len(limits) > max(len(named), 1) or len(ratios) > len(dict(ratios)):
        raise InvalidRequest("Give each set one value. --max-new-tokens without a set's name is for all of them.")
    for_all = limits[0][1] if limits else None
    Client(_link(url)).steer(weights=dict(ratios), max_new_tokens=named or for_all)
    print("Changed, for the groups that are admitted from now on.")
    return 0


def add_rows(url: str, file: Path, name: str | None) -> int:
    """Adds a file's rows to a set."""
    ids = Client(_link(url)).add_rows(file, name)
    print(printable(f"Added {ids[0]}." if len(ids) == 1 else f"Added {len(ids)} rows, {ids[0]} to {ids[-1]}."))
    return 0


def add_engine(url: str, server: str | None) -> int:
    """Starts one more engine, or attaches `server`. It does not wait until the engine is ready."""
    index = _link(url).call(AddEngine(id=uuid.uuid4().hex, url=server), int)
    print(f"Engine {index} is starting. It gets work once it has the current weights.")
    return 0


def drain_engine(url: str, engine: int) -> int:
    """Takes an engine out of the run, and waits until it has no samples left."""
    link = _link(url)
    link.call(DrainEngine(id=uuid.uuid4().hex, engine=engine))
    print(f"Engine {engine} is handing over its samples.", flush=True)
    while not _is_drained(_overview(link), engine):
        time.sleep(_DRAIN_POLL_SECONDS)
    print(f"Engine {engine} is drained.")
    return 0


def _is_free(run_dir: Path) -> bool:
    """Whether no service holds the run folder's lock. A read-only folder gives False, so that its service is asked."""
    try:
        with lock(run_dir / SERVICE_LOCK, 0):
            return True
    except StorageError:
        return False


def _link(url: str) -> Link:
    """Links to a service, and refuses one of another protocol before anything in it is changed."""
    link = Link(url, None, reconnect_seconds=RECONNECT_SECONDS)
    _overview(link)  # unlike `/v1/status`, it is answered while the service starts and after it has failed
    return link


def _overview(link: Link) -> Overview:
    return link.get("/page/overview", Overview)


def _is_drained(overview: Overview, number: int) -> bool:
    engines = overview.figures.engines if overview.figures else []
    return any(engine.number == number and engine.state == "drained" for engine in engines)


def _lines(overview: Overview) -> Iterator[str]:
    yield f"{overview.label}: {overview.model}"
    yield overview.sentence
    if overview.cause:
        yield overview.cause
    if not (figures := overview.figures):
        return
    if not overview.live:
        yield f"As of {datetime.fromtimestamp(figures.time).astimezone():%Y-%m-%d %H:%M:%S %Z}:"
    for tile in figures.tiles:
        yield f"{tile.name}: {tile.figure}. {tile.detail}"
    yield f"Engines: {figures.fleet}"
    for engine in figures.engines:
        line = ", ".join(filter(None, (f"Engine {engine.number}: {engine.state}", engine.figures)))
        yield f"{line} ({engine.cause})" if engine.cause else line
