"""The deadlines of the run as a whole. Those of single requests and engines are kept by the workers."""

from collections.abc import Callable

from rollout_service.config.schema import Config
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.ledger import Ledger
from rollout_service.core.report.view import RunView
from rollout_service.errors import EngineFailed, RolloutError, RolloutStalled


class Watchdog:
    """Fails a run that has no engine or stands still, and withdraws an update that no engine takes."""

    def __init__(
        self,
        *,
        config: Config,
        ledger: Ledger,
        fleet: Fleet,
        teachers: Teachers,
        view: RunView,
        fail: Callable[[RolloutError], None],
        now: float,
    ) -> None:
        self._start_seconds = config.engine.start_seconds
        self._stall_seconds = config.budget.stall_seconds
        self._ledger = ledger
        self._fleet = fleet
        self._teachers = teachers
        self._view = view
        self._fail = fail
        self._began_at = now
        self._ticked_at = now
        self._progressed_at = now
        self._update_waits_since = now

    def progressed(self, now: float) -> None:
        """A token, a sample, a reward or a verdict has come."""
        self._progressed_at = now

    def tick(self, now: float) -> None:
        self._excuse_waits(now)
        self._check_run(now)
        limit = self._stall_seconds
        if now - self._update_waits_since > limit:
            self._fleet.withdraw(f"no engine could take it within {limit:g} s. Awaited: {self._view.awaited()}", now)

    def _excuse_waits(self, now: float) -> None:
        """Only time in which something should have moved counts towards a stall."""
        activity = self._view.activity()
        starting = self._fleet.starting
        if activity == "loading_weights" or (activity == "starting" and starting) or self._teachers.starting:
            # Starts and loads have deadlines of their own. They stop the clock, but are no progress.
            self._progressed_at = min(self._progressed_at + now - self._ticked_at, now)
        elif activity not in ("generating", "starting"):
            self._progressed_at = now
        self._ticked_at = now
        if not self._fleet.update_waits or starting:
            self._update_waits_since = now

    def _check_run(self, now: float) -> None:
        fleet = self._fleet
        if all(engine.dead for engine in fleet.engines):
            cause = next(engine.first_cause for engine in fleet.engines if not engine.leaving)
            self._fail(EngineFailed(f"No engine is left. The first cause: {cause}"))
            fleet.withdraw("no engine is left", now)
        elif not fleet.was_up and now - self._began_at > self._start_seconds:
            awaited = self._view.awaited()
            self._fail(EngineFailed(f"No engine was ready within engine.start_seconds. Awaited: {awaited}."))
        elif now - self._progressed_at > self._stall_seconds:
            self._fail(
                RolloutStalled(
                    f"Nothing has moved for {self._stall_seconds:g} s while filling batch {self._ledger.filling}. "
                    f"Awaited: {self._view.awaited()}. If that is only slow, raise budget.stall_seconds."
                )
            )
