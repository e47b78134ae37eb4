"""Tracks one engine's progress: how fast it is, and which of its requests are in doubt.

Replies are not streamed, so a request shows nothing until it ends. But while the engine makes tokens and counts
as many requests as it was sent, each of them is running or waiting its turn, and none is touched. A request that is
in doubt is aborted. One that was healthy comes back with its tokens and goes on, and only silence is a fault.
"""

import math
from dataclasses import dataclass

from rollout_service.core.messages import EngineLoad

FADE = 0.95  # of the speed, with each reply or reading
IDLE_FADE = 0.01  # of the speed, when the engine has been idle: what was seen before says little
SPEED_MARGIN = 10  # a request may run this much slower than the engine does now

# Doubt is the time for which the engine has counted too few requests. The first two are shares of the timeout.
DOUBT_BEFORE_SEARCH = 1 / 2
MAX_DOUBT_OF_A_READING = 1 / 8  # so that one reading never starts a search
DOUBT_RELIEF = 3  # a full count takes doubt away this many times faster than a short one adds it


@dataclass(slots=True)
class _SentRequest:
    """A request that has not come back."""

    sent: float
    max_new_tokens: int
    timeout: float
    aborted: float = math.inf  # when it first was; infinite until then


class Progress:
    """The open requests of one engine. `timeout` is the longest silence allowed. `now` stands still in a pause."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._requests: dict[str, _SentRequest] = {}  # by the engine's request id
        self.made_tokens_at = -math.inf
        # Fading sums, for the speed.
        self._tokens = 0.0
        self._seconds = 0.0
        # The engine's readings.
        self._reading: EngineLoad | None = None
        self._read_at = -math.inf
        self._had_a_backlog_at = -math.inf
        self._changed_at = -math.inf  # the last time that the reading was a new one
        self._changed_before = -math.inf  # and the time before that
        self._undisturbed = False  # whether no request has come or gone since the readings last changed
        # The search for requests that the engine has lost.
        self._doubt = 0.0
        self._counted_at = -math.inf  # the last reading that proved something
        self._all_there_at = -math.inf  # the last time that there was no doubt
        self._short_since = -math.inf  # when the present doubt began
        self._searches = 0  # since there was last no doubt

    def __len__(self) -> int:
        """The number of requests that are at the engine."""
        return len(self._requests)

    @property
    def speed(self) -> float:
        """Tokens a second for each request, or 0 while that is unknown."""
        return self._tokens / self._seconds if self._seconds else 0.0

    def sent(self, rid: str, max_new_tokens: int, empty_replies: int, now: float) -> None:
        """Records a new request. Each earlier empty reply doubles its timeout, so that a slow prefill gets through."""
        if not self._requests:
            self._tokens *= IDLE_FADE
            self._seconds *= IDLE_FADE
            self._doubt = 0.0
            self._searches = 0
            self._counted_at = now
            self._all_there_at = now
        self._requests[rid] = _SentRequest(now, max_new_tokens, self._timeout * 2**empty_replies)
        self._undisturbed = False

    def ended(self, rid: str, tokens: int, now: float) -> None:
        """Records that a request has come back with so many tokens, or has been given up."""
        request = self._requests.pop(rid)
        self._undisturbed = False
        if tokens:
            self.made_tokens_at = now
            self._learn_speed(tokens, now - request.sent)

    def aborted(self, rid: str, now: float) -> None:
        """Records that a request is being aborted. It then has `timeout` to come back."""
        request = self._requests[rid]
        request.aborted = min(request.aborted, now)

    def read(self, reading: EngineLoad, now: float) -> None:
        """Learns from a reading whether the engine makes tokens, how fast, and whether it has all requests."""
        last = self._reading
        self._reading = reading
        self._read_at = now
        if reading.waiting:
            self._had_a_backlog_at = now
        if reading == last:  # a server may renew it only every few steps
            return
        if last:
            self._weigh_count(reading, last, now)
            grown = reading.used_tokens - last.used_tokens
            if (grown > 0 and reading.running) or reading.steps > last.steps:
                self.made_tokens_at = now
            # Only while the same requests run is the growth of the memory all new tokens.
            same_requests = self._undisturbed and reading.running == last.running
            if grown > 0 and reading.running > 0 and same_requests:
                self._learn_speed(grown, reading.running * (now - self._changed_at))
        self._changed_before = self._changed_at
        self._changed_at = now
        self._undisturbed = True

    def in_doubt(self, now: float) -> list[str]:
        """Returns the requests to abort. A search names its suspects only once, so the caller must act on them."""
        suspects = self._search_for_missing()
        return [
            rid
            for rid, request in self._requests.items()
            if request.aborted == math.inf and (rid in suspects or now > self._deadline(request, now))
        ]

    def lost(self, now: float) -> list[str]:
        """Returns the requests that have not answered their abort."""
        return [rid for rid, request in self._requests.items() if now > request.aborted + self._timeout]

    def _deadline(self, request: _SentRequest, now: float) -> float:
        """Returns when the request falls into doubt: after a silence of the engine, or after far too long."""
        if now - self._read_at > self._timeout:  # it gives no readings, so only an abort shows its tokens
            return request.sent + request.timeout
        silent = max(request.sent, self.made_tokens_at) + request.timeout
        # Others' requests on the same server could hide a missing one from the count for ever.
        longest = SPEED_MARGIN * request.max_new_tokens / self.speed if self.speed else math.inf
        return min(silent, max(request.sent, self._had_a_backlog_at) + request.timeout + longest)

    def _weigh_count(self, reading: EngineLoad, last: EngineLoad, now: float) -> None:
        """Adds doubt if the engine counts too few requests, unless the gap may be those that it is prefilling."""
        sent = [request.sent for request in self._requests.values() if request.aborted == math.inf]
        missing = len(sent) - reading.running - reading.waiting
        newcomers = sum(at >= self._changed_before for at in sent) + max(last.waiting - reading.waiting, 0)
        if 0 < missing <= newcomers:
            return
        seconds = min(now - self._counted_at, self._timeout * MAX_DOUBT_OF_A_READING)
        self._counted_at = now
        if missing > 0:
            if not self._doubt:
                self._short_since = now
            self._doubt += seconds
        else:
            self._doubt = max(self._doubt - DOUBT_RELIEF * seconds, 0)
            if not self._doubt:
                self._searches = 0
                self._all_there_at = self._changed_at

    def _search_for_missing(self) -> set[str]:
        """Returns the requests that the engine may have lost, once its count has been short for long enough.

        The first search names those sent as the count fell short, and the next all older ones too.
        Later searches grow rarer, in case this engine always counts too few.
        """
        if self._doubt < self._timeout * DOUBT_BEFORE_SEARCH * 2 ** max(self._searches - 1, 0):
            return set()
        first = -math.inf if self._searches else self._all_there_at
        last = self._short_since
        self._doubt = 0.0
        self._searches += 1
        return {rid for rid, request in self._requests.items() if first <= request.sent <= last}

    def _learn_speed(self, tokens: float, seconds: float) -> None:
        self._tokens = self._tokens * FADE + tokens
        self._seconds = self._seconds * FADE + seconds
