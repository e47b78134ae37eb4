"""What the status page and `rollout-service status` show. It has no sample text."""

from rollout_service.server.gateway import Gateway
from rollout_service.server.health import health_of

_STOPPED = {"finished": "The run has finished.", "failed": "The run has failed."}


def overview_of(gateway: Gateway, *, authorized: bool) -> dict[str, object]:
    """Until there is a snapshot, it lacks `version` and the keys after it."""
    health = health_of(gateway, authorized=authorized)
    bottleneck, sentence = gateway.timeline.bottleneck()
    if gateway.activity in _STOPPED:
        bottleneck = None
        sentence = _STOPPED[gateway.activity]
    overview = {
        "status": health["status"],
        "cause": health["cause"],
        "activity": health["activity"],
        "model": gateway.config.model,
        "bottleneck": bottleneck,
        "sentence": sentence,
        "points": list(gateway.timeline.points),
    }
    snapshot = gateway.latest
    if not snapshot:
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
