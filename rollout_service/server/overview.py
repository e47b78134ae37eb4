"""What the status page and `rollout-service status` show. It has no sample text."""

from typing import Any

from rollout_service.server.gateway import Gateway
from rollout_service.server.health import health_of

_STOPPED = {"finished": "The run has finished.", "failed": "The run has failed."}


def overview_of(gateway: Gateway, authorized: bool) -> dict[str, Any]:
    health = health_of(gateway, authorized)
    (bottleneck, sentence) = gateway.timeline.bottleneck()
    overview = {
        **{key: health[key] for key in ("status", "cause", "activity")},
        "model": gateway.config.model,
        "bottleneck": None if health["activity"] in _STOPPED else bottleneck,
        "sentence": _STOPPED.get(health["activity"], sentence),
        "points": list(gateway.timeline.points),
    }
    if not (snapshot := gateway.latest):
        return overview
    return overview | {
        "version": snapshot.status.version,
        "batch": {"step": snapshot.filling, "groups": snapshot.placed, "of": gateway.config.batch.groups},
        "ready_batches": snapshot.status.ready_batches,
        "budget": {"remaining": snapshot.budget_remaining, "limit": snapshot.budget_limit},
        "groups": snapshot.status.groups,
        "rejected": snapshot.counts.get("rejected", {}),
        "rates": snapshot.rates,
        "engines": snapshot.engines,
    }
