"""What the commands print. Prompts and model output never reach the terminal as control characters."""

import sys
import time

import msgspec

from rollout_service.client.batch import Batch
from rollout_service.client.launch import report
from rollout_service.core.snapshot import Snapshot
from rollout_service.errors import ConfigError, RolloutError, printable, shorten
from rollout_service.protocol import Problem

SHOWN_GROUPS = 8


def show_error(error: RolloutError) -> int:
    """Returns the exit code."""
    message = printable(str(error))
    print(f"{type(error).__name__}: {message}", file=sys.stderr, flush=True)
    report("error", msgspec.json.encode(Problem(type(error).__name__, message)))
    return 2 if isinstance(error, ConfigError) else 1


def show_batch(batch: Batch, with_groups: bool) -> None:
    stats = batch.stats
    rejected = "".join(f", {count} {reason}" for reason, count in stats["rejected"].items())
    lines = [
        f"Batch {batch.step}: {len(batch.groups)} groups accepted{rejected}; acceptance rate "
        f"{stats['acceptance_rate']:.0%}; reward {stats['reward_before_filter']:.2f} before filtering, "
        f"{stats['reward_after_filter']:.2f} after"
    ]
    for group in batch.groups[: SHOWN_GROUPS * with_groups]:
        prompt = group.prompt if isinstance(group.prompt, str) else group.prompt[-1]["content"]
        best, worst = (pick(group.samples, key=lambda sample: sample.reward) for pick in (max, min))
        rewards = " ".join(f"{sample.reward:.2g}" for sample in group.samples)
        lines.append(
            f"  group {group.group_id} {shorten(prompt, 40)!r} rewards [{rewards}] "
            f"best {best.text[-24:]!r} worst {worst.text[-24:]!r}"
        )
    print(printable("\n".join(lines)), flush=True)


class ProgressLine:
    """A line whenever something has changed, at most every few seconds."""

    def __init__(self) -> None:
        self._line = ""
        self._shown_at = -float("inf")

    def show(self, snapshot: Snapshot) -> None:
        groups = snapshot.status.groups
        rate = snapshot.rates.acceptance
        line = (
            f"[{snapshot.activity.replace('_', ' ')}] version {snapshot.status.version}, batch {snapshot.filling} has "
            f"{snapshot.placed} groups; {groups['open']} open, {groups['queued']} queued, {groups['delivered']} "
            f"delivered, {groups['rejected']} rejected, {groups['failed']} failed; "
            + ("" if rate is None else f"acceptance rate {rate:.0%}, ")
            + f"budget left {snapshot.budget_remaining}"
        )
        if line != self._line and time.monotonic() - self._shown_at > (2 if sys.stderr.isatty() else 5):
            print(line, file=sys.stderr, flush=True)
            self._line = line
            self._shown_at = time.monotonic()
