"""The timeouts of the run as a whole. The workers keep those of single samples and engines."""

from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.report.snapshot import Activity, Snapshot
from rollout_service.errors import EngineFailed, RolloutError, RolloutStalled


@dataclass(kw_only=True)
class Watchdog:
    """Fails a run that has no engine or stands still, and withdraws an update that no engine takes."""

    config: Config
    fleet: Fleet
    teachers: Teachers
    fail: Callable[[RolloutError], None]
    snapshot: Callable[[], Snapshot]  # for the messages
    began_at: float

    def __post_init__(self) -> None:
        self._ticked_at = self._progressed_at = self._update_waits_since = self.began_at

    def progressed(self, now: float) -> None:
        """Restarts the stall clock, since a token, a sample, a reward or a verdict has come."""
        self._progressed_at = now

    def tick(self, activity: Activity, now: float) -> None:
        """Checks every timeout."""
        self._excuse_waits(activity, now)
        self._check_run(now)
        limit = self.config.budget.stall_seconds
        if now - self._update_waits_since > limit:
            awaited = self.snapshot().awaited
            self.fleet.withdraw(f"no engine could take it within {limit:g} s. Awaited: {awaited}", now)

    def _excuse_waits(self, activity: Activity, now: float) -> None:
        """Keeps the time in which nothing had to move from counting towards a stall."""
        starting = self.fleet.starting
        if activity == "loading_weights" or (activity == "starting" and starting) or self.teachers.starting:
            # Starts and loads have timeouts of their own. They stop the clock, but are no progress.
            self._progressed_at = min(self._progressed_at + now - self._ticked_at, now)
        elif activity not in ("generating", "starting"):
            self._progressed_at = now
        self._ticked_at = now
        if not self.fleet.update_waits or starting:
            self._update_waits_since = now

    def _check_run(self, now: float) -> None:
        fleet = self.fleet
        limit = self.config.budget.stall_seconds
        if all(engine.gone for engine in fleet.engines):
            cause = next(engine.first_cause for engine in fleet.engines if not engine.leaving)
            self.fail(EngineFailed(f"No engine is left. The first cause: {cause}"))
            fleet.withdraw("no engine is left", now)
        elif not fleet.was_up and now - self.began_at > self.config.engine.start_seconds:
            awaited = self.snapshot().awaited
            self.fail(EngineFailed(f"No engine was ready within engine.start_seconds. Awaited: {awaited}."))
        elif now - self._progressed_at > limit:
            message = (
                f"Nothing has moved for {limit:g} s while filling batch {self.snapshot().filling}. "
                f"Awaited: {self.snapshot().awaited}. If that is only slow, raise budget.stall_seconds."
            )
            self.fail(RolloutStalled(message))
