"""The lifecycle that engines and teachers' servers share: their states, their back-off, and when they are given up.

A server is in one state at a time, and only `TRANSITIONS` moves it to another. Teachers never load or pause.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rollout_service.core.commands import Warn

FIRST_START_TRIES = 3  # for a server that has never been up
# The first and the longest back-off, in seconds. Asking a server whether it is back costs nothing; a start costs a lot.
RECONNECT_SECONDS = (0.1, 1.0)
RESTART_SECONDS = (0.25, 30.0)
_MAX_DOUBLINGS = 10  # past either limit, and keeps the power from overflowing

State = Literal[
    "down", "starting", "reconnecting", "serving", "needs_weights", "paused", "loading", "pausing", "dead", "drained"
]
_ON_LOSS: dict[str, State] = {"fail": "down", "give_up": "dead", "retire": "drained"}
_WHEN_FREE: dict[str, State] = {
    "serve": "serving",
    "fall_behind": "needs_weights",
    "hold": "paused",
    "load": "loading",
    "set_pause": "pausing",
}
# For each state, the state that each trigger leads to. A trigger that is not listed has come late, and is ignored.
TRANSITIONS: dict[State, dict[str, State]] = {
    "down": {"start": "starting", "reconnect": "reconnecting", **_ON_LOSS},  # waits out its back-off
    "starting": {"connect": "serving", **_ON_LOSS},
    "reconnecting": {"connect": "serving", **_ON_LOSS},  # an attached server that has been up before
    "serving": _WHEN_FREE | _ON_LOSS,
    "needs_weights": _WHEN_FREE | _ON_LOSS,  # lacks the current weights, and cannot load them
    "paused": _WHEN_FREE | _ON_LOSS,
    "loading": {"answer": "serving", **_ON_LOSS},
    "pausing": {"answer": "serving", **_ON_LOSS},  # or resuming
    "dead": {"retire": "drained"},
    "drained": {},
}


@dataclass(slots=True, eq=False, kw_only=True)
class FleetServer:
    """One server's state, and its record of failures."""

    index: int  # among the engines, or among the servers of all teachers
    name: str  # for the log
    attached: bool  # someone else runs it, so it is never started, and never runs out of restarts
    max_restarts: int
    emit: Callable[[Warn], None]
    state: State = "down"
    was_up: bool = False
    failures: int = 0  # since it last finished any work
    retry_at: float = 0.0  # the end of its back-off
    cause: str | None = None  # why it is down, or lacks the weights
    first_cause: str | None = None  # the cause of the first of those failures

    @property
    def free(self) -> bool:
        """Whether the server is up, and owes no answer to a command."""
        return "serve" in TRANSITIONS[self.state]

    @property
    def gone(self) -> bool:
        """Whether the server is out of the run for good."""
        return self.state in ("dead", "drained")

    @property
    def starting(self) -> bool:
        """Whether a start is under way. Asking an attached server again and again is no start."""
        return self.state == "starting" and not (self.attached and self.failures)

    def move(self, trigger: str) -> bool:
        """Follows `TRANSITIONS`. Returns False, and stays, if the present state has no such trigger."""
        target = TRANSITIONS[self.state].get(trigger)
        self.state = target or self.state
        return target is not None

    def start_if_due(self, now: float) -> bool:
        """Returns True if the server was down and its back-off has ended. The caller must then connect to it."""
        return now >= self.retry_at and self.move("reconnect" if self.attached and self.was_up else "start")

    def connected(self) -> bool:
        """Marks the server as up. Returns False if the news has come late."""
        if not self.move("connect"):
            return False
        self.was_up = True
        self.cause = None
        return True

    def worked(self) -> None:
        """Counts the server's restarts afresh, since it has finished some work."""
        self.failures = 0

    def failed(self, cause: str, *, fatal: bool, uses_a_restart: bool, now: float) -> None:
        """Takes the server down for a back-off, or for good if the failure is `fatal` or its restarts are spent."""
        if self.gone:
            return
        if cause != self.cause:
            self.emit(Warn(f"{self.name} is down: {cause}"))
        self.cause = cause
        if not self.failures:
            self.first_cause = cause
        if uses_a_restart or not self.failures:
            self.failures += 1
        restarts = self.max_restarts if self.was_up else min(self.max_restarts, FIRST_START_TRIES - 1)
        self.move("give_up" if fatal or (self.failures > restarts and not self.attached) else "fail")
        first, longest = RECONNECT_SECONDS if self.attached else RESTART_SECONDS
        self.retry_at = now + min(first * 2.0 ** min(self.failures - 1, _MAX_DOUBLINGS), longest)
