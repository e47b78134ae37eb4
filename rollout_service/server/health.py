"""The answer of `/health`."""

from rollout_service.server.gateway import SILENCE, Gateway
from rollout_service.server.redaction import WITHHELD, public_message

_MOST_ROWS_NAMED = 100


def health_of(gateway: Gateway, *, authorized: bool) -> dict[str, object]:
    """The route needs no token, so a caller without one gets no text of a sample."""
    snapshot = gateway.latest
    status, cause = _status_and_cause(gateway, authorized=authorized)
    report: dict[str, object] = {"status": status, "cause": cause, "activity": gateway.activity}
    if snapshot:
        report |= {
            "next_step": snapshot.status.next_step,
            "version": snapshot.status.version,
            "groups": snapshot.status.groups,
            "engines": [engine.state for engine in snapshot.engines],
            "set_aside": snapshot.set_aside[:_MOST_ROWS_NAMED],
            "episode_errors": snapshot.rates.episode_errors,
        }
    if gateway.failure:
        report["error"] = type(gateway.failure).__name__
    return report


def _status_and_cause(gateway: Gateway, *, authorized: bool) -> tuple[str, str | None]:
    snapshot = gateway.latest
    if gateway.failure:
        message = str(gateway.failure) if authorized else public_message(gateway.failure)
        return "failed", f"{type(gateway.failure).__name__}: {message}"
    if not snapshot:
        return "starting", "reading the prompts and starting Ray"
    if gateway.restarting:
        return "degraded", "the assembler and the queue are being restarted"
    if snapshot.activity == "starting" and not snapshot.was_up:
        return "starting", f"waiting for {snapshot.awaited if authorized else 'the engines'}"
    if gateway.silent:
        return "degraded", SILENCE
    if snapshot.problem:
        return "degraded", snapshot.problem.message if authorized else f"{snapshot.problem.error}: {WITHHELD}"
    if snapshot.streak and snapshot.streak.kind == "failed":
        return "degraded", f"the last {snapshot.streak.groups} groups all failed ({snapshot.streak.reason})"
    for index, engine in enumerate(snapshot.engines):
        if engine.slow or (not engine.healthy and engine.state != "drained"):
            cause = f"engine {index} is {engine.state}"
            if engine.cause and authorized:
                cause += f": {engine.cause}"
            return "degraded", cause
    for teacher in snapshot.teachers:
        if teacher.cause:
            cause = f"the teacher {teacher.name} has {teacher.up} of its {teacher.servers} servers up"
            return "degraded", f"{cause}: {teacher.cause}" if authorized else cause
    return "ok", None
