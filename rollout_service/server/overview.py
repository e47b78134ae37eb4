"""How the run stands: the head of the status page, `rollout-service status`, and the answer of `/health`."""

import contextlib
import time
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollout_service.core.report.snapshot import Snapshot
from rollout_service.core.report.streaks import Streak
from rollout_service.disk import draft_of
from rollout_service.history.folder import HistoryFolder
from rollout_service.server.figures import Figures, ails, describe_fleet, figures_of, is_down
from rollout_service.server.gateway import SILENCE, Gateway
from rollout_service.server.redaction import WITHHELD, public_message

FRESH_SECONDS = 5  # for which a snapshot counts as the present
Tone = Literal["good", "quiet", "warning", "bad"]
_FAILED_PARTS = {"refused": "engine", "engine": "engines"}
_MOST_ROWS_NAMED = 100


class Overview(Struct):
    """How the run stands, in a headline and figures. The latest one is kept in the history."""

    label: str  # a word or two, such as `failed`
    tone: Tone
    sentence: str
    cause: str | None = None
    public_cause: str | None = None  # without what may quote a sample
    model: str = ""
    figures: Figures | None = None
    live: bool = False  # whether those are the present ones

    def redacted(self) -> "Overview":
        return replace(self, cause=self.public_cause, figures=self.figures.redacted() if self.figures else None)


def overview_of(gateway: Gateway, earlier: Figures | None = None) -> Overview:
    """Builds the overview of a live service.

    `earlier` has the previous service's figures, shown until it has its own.
    """
    headline = _headline(gateway)
    figures = earlier
    if gateway.latest:
        speed = gateway.timeline.tokens_a_second()
        figures = figures_of(gateway.latest, time=gateway.observed_at, tokens_a_second=speed)
    is_fresh = time.time() - gateway.observed_at < FRESH_SECONDS
    return replace(
        headline,
        public_cause=(headline.public_cause or WITHHELD) if headline.cause else None,
        model=gateway.config.model,
        figures=figures,
        live=is_fresh and not gateway.restarting and not gateway.stopped,
    )


def store_overview(overview: Overview, folder: HistoryFolder) -> None:
    """Writes the overview into the history. It is not synced, and a full disk is left for the journal to report."""
    with contextlib.suppress(OSError):
        draft_of(folder.status).write_bytes(msgspec.json.encode(overview))
        draft_of(folder.status).replace(folder.status)


def stored_overview(folder: HistoryFolder) -> Overview:
    """Reads the last overview that the run's service wrote, marked as not live."""
    try:
        overview = msgspec.json.decode(folder.status.read_bytes(), type=Overview)
    except (OSError, msgspec.DecodeError):
        return Overview(label="not live", tone="quiet", sentence="The service has left no word of how it stands.")
    if overview.label in ("finished", "failed", "stopped"):
        return replace(overview, live=False)
    sentence = "The service has not said that it ended: it was killed, or it still runs."
    return Overview(label="not live", tone="quiet", sentence=sentence, model=overview.model, figures=overview.figures)


def _headline(gateway: Gateway) -> Overview:
    snapshot = gateway.latest
    if gateway.failure:
        kind = type(gateway.failure).__name__
        public_cause = f"{kind}: {public_message(gateway.failure)}"
        cause = f"{kind}: {gateway.failure}"
        return Overview("failed", "bad", "The run has failed.", cause=cause, public_cause=public_cause)
    if snapshot and snapshot.activity == "finished":
        return Overview("finished", "good", f"Finished: the last batch was step {snapshot.filling - 1}.")
    if gateway.stopped:
        return Overview("stopped", "quiet", "The service was stopped.")
    if not snapshot:
        return Overview("starting", "quiet", "The service is reading the prompts and starting Ray.")
    if gateway.restarting:
        return Overview("restarting", "warning", "The assembler and the queue are being restarted.")
    if gateway.silent or time.time() - gateway.observed_at >= FRESH_SECONDS:
        return Overview("not answering", "warning", SILENCE)
    return _trouble(snapshot) or _all_well(snapshot, gateway.timeline.sentence())


def _trouble(snapshot: Snapshot) -> Overview | None:
    """Returns the headline for the run's worst present problem, or None if it has none."""
    engines = [engine for engine in snapshot.engines if engine.state != "drained"]
    ailing = [(number, engine) for number, engine in enumerate(snapshot.engines) if ails(engine)]
    cause = next((f"Engine {number}: {engine.cause}" for number, engine in ailing if engine.cause), None)
    if any(map(is_down, engines)) and all(is_down(engine) or engine.state == "starting" for engine in engines):
        return Overview("no engine", "bad", "No engine is up.", cause=cause)
    if snapshot.problem:
        return Overview("needs weights", "bad", "No engine has the current weights.", cause=snapshot.problem.message)
    if teacher := next((teacher for teacher in snapshot.teachers if teacher.cause), None):
        sentence = f"The teacher {teacher.name} has {teacher.up} of its {teacher.servers} servers up."
        if not teacher.up:
            return Overview("no teacher", "bad", f"{sentence} It is the bottleneck.", cause=teacher.cause)
        return Overview("degraded", "warning", sentence, cause=teacher.cause)
    if snapshot.streak:
        return _of_streak(snapshot.streak)
    if ailing:
        return Overview("degraded", "warning", f"Engines: {describe_fleet(engines)}.", cause=cause)
    return None


def _of_streak(streak: Streak) -> Overview:
    groups = f"the last {streak.groups} groups"
    if streak.kind == "failed":
        sentence = f"All of {groups} failed, in the {_FAILED_PARTS.get(streak.reason, streak.reason)}."
        if streak.reason == "episodes":  # these groups were scored all the same
            sentence = f"Every sample of {groups} ended in an error."
        return Overview("failing", "bad", sentence, cause=streak.cause)
    if streak.kind == "rejected":
        return Overview(
            "all rejected",
            "warning",
            f"The filters rejected all of {groups}.",
            cause=f"The commonest reason: {streak.reason}.",
        )
    if streak.truncated >= 0.5:
        cause = f"{streak.truncated:.0%} of those samples were cut off at their token limit."
    else:
        cause = "Either the reward is broken, or the prompts are too hard or too easy. Read the samples."
    sentence = f"Every reward in {groups} was {streak.reward:.7g}."
    return Overview("constant reward", "warning", sentence, cause=cause, public_cause=cause)


def _all_well(snapshot: Snapshot, bottleneck: str) -> Overview:
    if snapshot.activity == "starting":
        return Overview("starting", "quiet", f"The engines {'and teachers ' if snapshot.teachers else ''}are starting.")
    return Overview(f"ok, {snapshot.activity.replace('_', ' ')}", "good", bottleneck)


def health_of(gateway: Gateway, *, authorized: bool) -> dict[str, object]:
    """Returns the body of `/health`. The route is open to all, so causes that may quote a sample need `authorized`."""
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
