"""The answer of `/health`."""

from typing import Any

from rollout_service.errors import without_examples
from rollout_service.server.gateway import Gateway


def health_of(gateway: Gateway, authorized: bool) -> dict[str, Any]:
    snapshot = gateway.latest
    status, cause = _status(gateway)
    if cause and not authorized:
        cause = without_examples(cause)
    report: dict[str, Any] = {"status": status, "cause": cause, "activity": gateway.activity}
    if snapshot:
        report |= {
            "next_step": snapshot.status.next_step,
            "version": snapshot.status.version,
            "groups": snapshot.status.groups,
            "engines": [engine.state for engine in snapshot.engines],
            "set_aside": snapshot.set_aside[:100],
        }
    if gateway.failure:
        report["error"] = type(gateway.failure).__name__
    return report


def _status(gateway: Gateway) -> tuple[str, str | None]:
    snapshot = gateway.latest
    if gateway.failure:
        return "failed", f"{type(gateway.failure).__name__}: {gateway.failure}"
    if not snapshot:
        return "starting", "reading the prompts and starting Ray"
    if gateway.restarting:
        return "degraded", "the assembler and the queue are being restarted"
    if snapshot.activity == "starting" and not snapshot.was_up:
        return "starting", f"waiting for {snapshot.awaited}"
    if snapshot.problem:
        return "degraded", snapshot.problem.message
    for index, engine in enumerate(snapshot.engines):
        if engine.slow or (not engine.healthy and engine.state != "drained"):
            return "degraded", f"engine {index} is {engine.state}" + (f": {engine.cause}" if engine.cause else "")
    return "ok", None
