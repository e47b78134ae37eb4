"""What the commands print. Prompts and model output never reach the terminal as control characters."""

import contextlib
import math
import sys
import time

import msgspec

from rollout_service.client.launch import report
from rollout_service.core.messages import ERROR_CAUSES
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.errors import ConfigError, RolloutError, StorageError, printable, shorten
from rollout_service.protocol import Problem
from rollout_service.records import BatchStats, Group, Metrics
from rollout_service.server.figures import describe_errors

SHOWN_GROUPS = 8
_PROMPT_CHARACTERS = 40  # from a prompt's start
_RESPONSE_CHARACTERS = 24  # from a response's end
_TERMINAL_INTERVAL_SECONDS = 2
_LOG_INTERVAL_SECONDS = 5


def show_error(error: RolloutError) -> int:
    """Prints an error, and passes it to `launch` if that started this process. Returns the exit code."""
    message = printable(str(error))
    print(f"{type(error).__name__}: {message}", file=sys.stderr, flush=True)
    with contextlib.suppress(StorageError):  # the folder was cleaned, or is full. The client learns it over HTTP
        report("error", msgspec.json.encode(Problem(type(error).__name__, message)))
    return 2 if isinstance(error, ConfigError) else 1


def show_batch(step: int, groups: int, stats: BatchStats, metrics: Metrics) -> None:
    dropped = "".join(f", {count} {reason}" for reason, count in stats["rejected"].items())
    acceptance = f"acceptance rate {stats['acceptance_rate']:.0%}"
    if stats["failed"]:
        dropped += f", {stats['failed']} failed"
        acceptance += " of those that were scored"
    line = (
        f"Batch {step}: {groups} groups accepted{dropped}; {acceptance}; "
        f"reward {stats['reward_before_filter']:.2f} before filtering, {stats['reward_after_filter']:.2f} after"
    )
    errors: dict[str, float] = {
        each: share for each in ERROR_CAUSES if (share := metrics.get(f"episode_errors/{each}"))
    }
    print(printable(line + _of_errors(errors)), flush=True)


def _of_errors(shares: dict[str, float]) -> str:
    return f"; samples with an error: {describe_errors(shares)}" if shares else ""


def show_group(group: Group) -> None:
    prompt = group.prompt if isinstance(group.prompt, str) else group.prompt[-1]["content"]
    best = max(group.samples, key=lambda sample: sample.reward)
    worst = min(group.samples, key=lambda sample: sample.reward)
    rewards = " ".join(f"{sample.reward:.7g}" for sample in group.samples)
    line = (
        f"  group {group.group_id} {shorten(prompt, _PROMPT_CHARACTERS)!r} rewards [{rewards}] "
        f"best {best.text[-_RESPONSE_CHARACTERS:]!r} worst {worst.text[-_RESPONSE_CHARACTERS:]!r}"
    )
    print(printable(line), flush=True)


class ProgressLine:
    """Prints a line of progress whenever something has changed, at most every few seconds."""

    def __init__(self) -> None:
        self._line = ""
        self._shown_at = -math.inf

    def show(self, snapshot: Snapshot) -> None:
        groups = snapshot.status.groups
        rate = snapshot.rates.acceptance
        acceptance = "" if rate is None else f"acceptance rate {rate:.0%}, "
        line = (
            f"[{snapshot.activity.replace('_', ' ')}] version {snapshot.status.version}, batch {snapshot.filling} has "
            f"{snapshot.placed} groups; {groups['open']} open, {groups['queued']} queued, {groups['delivered']} "
            f"delivered, {groups['rejected']} rejected, {groups['failed']} failed; "
            f"{acceptance}budget left {snapshot.budget_remaining}{_of_errors(snapshot.rates.episode_errors)}"
        )
        interval = _TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
        if line != self._line and time.monotonic() - self._shown_at > interval:
            print(line, file=sys.stderr, flush=True)
            self._line = line
            self._shown_at = time.monotonic()
