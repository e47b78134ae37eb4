"""The commands that speak to a running service: `status`, `add-engine` and `drain-engine`."""

import time
import uuid
from typing import Any

from rollout_service.client.link import Link
from rollout_service.errors import printable
from rollout_service.protocol import AddEngine, DrainEngine, token_from_environment

RECONNECT_SECONDS = 3
_DRAIN_POLL_SECONDS = 0.5
_Json = dict[str, Any]  # the overview or a part of it, as server/overview.py writes it


def status(url: str) -> int:
    """Prints a summary of the run. Returns 1 if it has failed."""
    overview = _overview(_link(url))
    lines = [
        f"{overview['status']}, {overview['activity'].replace('_', ' ')}: {overview['model']}",
        overview["sentence"],
    ]
    if overview["cause"]:
        lines.append(overview["cause"])
    if "batch" in overview:  # a service that is still starting has no stats
        lines += _stats_lines(overview)
    print(printable("\n".join(lines)))
    return 1 if overview["status"] == "failed" else 0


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
    while _overview(link)["engines"][engine]["state"] != "drained":
        time.sleep(_DRAIN_POLL_SECONDS)
    print(f"Engine {engine} is drained.")
    return 0


def _link(url: str) -> Link:
    return Link(url, token_from_environment(), reconnect_seconds=RECONNECT_SECONDS)


def _overview(link: Link) -> _Json:
    return link.get("/page/overview", _Json)


def _stats_lines(overview: _Json) -> list[str]:
    batch = overview["batch"]
    budget = overview["budget"]
    rates = overview["rates"]
    lines = [
        f"Batch {batch['step']} has {batch['groups']} of {batch['of']} groups, on version {overview['version']}; "
        f"{overview['ready_batches']} full batches wait; {budget['remaining']} of {budget['limit']} resubmissions left",
        f"Groups: {_listed(overview['groups'])}",
    ]
    if overview["rejected"]:
        lines.append(f"Rejected: {_listed(overview['rejected'])}")
    if rates["acceptance"] is not None:
        line = f"Acceptance rate {rates['acceptance']:.0%}; reward {rates['reward_before_filter']:.2f} before filtering"
        if rates["reward_after_filter"] is not None:
            line += f", {rates['reward_after_filter']:.2f} after"
        lines.append(line)
    lines += [_engine_line(index, engine) for index, engine in enumerate(overview["engines"])]
    return lines


def _engine_line(index: int, engine: _Json) -> str:
    line = f"Engine {index}: {engine['state']}"
    if engine["capacity"]:
        line += f", {engine['generating']} samples for {engine['capacity']} places, {engine['scoring']} being scored"
    if engine["cause"]:
        line += f" ({engine['cause']})"
    return line


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
