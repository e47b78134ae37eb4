"""The commands that speak to a running service: `status`, `add-engine` and `drain-engine`."""

import time
import uuid
from typing import Any

from rollout_service.client.link import Link
from rollout_service.errors import printable
from rollout_service.protocol import AddEngine, DrainEngine, token_from_environment

PATIENCE_SECONDS = 3


def status(url: str) -> int:
    """Returns 1 if the run has failed."""
    overview = _overview(_link(url))
    lines = [
        f"{overview['status']}, {overview['activity'].replace('_', ' ')}: {overview['model']}",
        overview["sentence"],
    ]
    lines += [overview["cause"]] if overview["cause"] else []
    print(printable("\n".join(lines + (_figures(overview) if "batch" in overview else []))))
    return int(overview["status"] == "failed")


def add_engine(url: str, server: str | None) -> int:
    index = _link(url).call(AddEngine(id=uuid.uuid4().hex, url=server), int)
    print(f"Engine {index} is starting. It gets work once it has the current weights.")
    return 0


def drain_engine(url: str, engine: int) -> int:
    (link := _link(url)).call(DrainEngine(id=uuid.uuid4().hex, engine=engine))
    print(f"Engine {engine} is handing over its samples.", flush=True)
    while _overview(link)["engines"][engine]["state"] != "drained":
        time.sleep(0.5)
    print(f"Engine {engine} is drained.")
    return 0


def _link(url: str) -> Link:
    return Link(url, token_from_environment(), PATIENCE_SECONDS)


def _overview(link: Link) -> dict[str, Any]:
    return link.get("/page/overview", dict[str, Any])


def _figures(overview: dict[str, Any]) -> list[str]:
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
        after = "" if rates["reward_after_filter"] is None else f", {rates['reward_after_filter']:.2f} after"
        before = f"{rates['reward_before_filter']:.2f} before filtering"
        lines.append(f"Acceptance rate {rates['acceptance']:.0%}; reward {before}{after}")
    for index, engine in enumerate(overview["engines"]):
        load = f", {engine['generating']} samples for {engine['capacity']} places, {engine['scoring']} being scored"
        lines.append(f"Engine {index}: {engine['state']}{load * bool(engine['capacity'])}{_cause(engine)}")
    return lines


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _cause(engine: dict[str, Any]) -> str:
    return f" ({engine['cause']})" if engine["cause"] else ""
