"""A continuous-batching engine that runs out of KV memory as SGLang does, step by step, in any caller's time.

Requests start in order while they fit beside a reserve for the running ones. When memory is full, the one with the
fewest tokens is retracted to the back of the backlog. Free memory holds finished requests' caches, the newest first.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from rollout_service.core.messages import EngineLoad
from tests.support.workloads import PROMPT_TOKENS

# SGLang reserves a tenth of the next 4,096 tokens for each running request. Ours stand for 8 each.
LOOKAHEAD = 512
RESERVE = 0.1


@dataclass(eq=False)
class Call:
    """One request. It would end after `length` tokens, while the engine knows only its `limit`."""

    row: int
    sample: Hashable
    context: int
    length: int
    limit: int
    done: Callable[["Call"], None]
    made: int = 0  # when it last left the batch
    first_step: int = 0


class SimulatedEngine:
    def __init__(self, hardware, now=0.0):
        self.hardware = hardware
        self.slowdown = 1
        self.paused = False
        self.decoded = self.prefilled = self.aborted = 0
        self._busy_until = now
        self._steps = 0
        self._used = 0
        self._running = set()
        self._backlog = deque()
        self._endings = []
        self._tie_breaker = itertools.count()
        self._cache = {}
        self._cached_tokens = 0
        self._prompts = set()

    def reading(self):
        return EngineLoad(len(self._running), len(self._backlog), self._used)

    def made(self, call):
        return self._steps - call.first_step if call in self._running else call.made

    def submit(self, call):
        self._backlog.append(call)

    def abort(self, call):
        if call in self._running or call in self._backlog:
            self.aborted += 1
            self._end(call)

    def pause(self):
        """As for new weights: every request is retracted, and the cache is emptied."""
        self.paused = True
        for call in sorted(self._running, key=self.made):
            self._leave(call)
            self._backlog.appendleft(call)
        self._cache = {}
        self._cached_tokens = 0
        self._prompts = set()

    def advance(self, now):
        while self._busy_until < now and not self.paused and (self._running or self._backlog):
            self._step()
        self._busy_until = max(self._busy_until, now)

    def _step(self):
        hardware = self.hardware
        seconds = self._admit() * hardware.per_prefilled_token
        while self._used + len(self._running) > hardware.memory:
            youngest = min(self._running, key=self.made)
            self._leave(youngest)
            self._backlog.append(youngest)
        count = len(self._running)
        seconds += hardware.step + hardware.per_sequence * count + hardware.per_cached_token * self._used
        self._busy_until += seconds * self.slowdown
        self._steps += 1
        self._used += count
        self.decoded += count
        self._evict()
        while self._endings and self._endings[0][0] <= self._steps:
            call = heapq.heappop(self._endings)[2]
            if call in self._running and self.made(call) >= call.length:
                self._end(call)

    def _admit(self):
        """Starts the requests that fit. Returns the number of tokens that had to be prefilled."""
        prefilled = 0
        while self._backlog and len(self._running) < self.hardware.slots and self._fits(self._backlog[0]):
            call = self._backlog.popleft()
            tokens = call.context + call.made
            cached = self._cache.pop(call.sample, 0)
            self._cached_tokens -= cached
            if call.row in self._prompts:
                cached = max(cached, PROMPT_TOKENS)
            prefilled += tokens - min(cached, tokens)
            self._prompts.add(call.row)
            self._used += tokens
            call.first_step = self._steps - call.made
            self._running.add(call)
            heapq.heappush(self._endings, (call.first_step + call.length, next(self._tie_breaker), call))
            self._evict()
        self.prefilled += prefilled
        return prefilled

    def _fits(self, call):
        wanted = call.context + call.made + min(call.limit - call.made, LOOKAHEAD)
        return (
            not self._running or self._used + wanted + RESERVE * LOOKAHEAD * len(self._running) <= self.hardware.memory
        )

    def _evict(self):
        while self._cache:
            excess = self._used + self._cached_tokens - self.hardware.memory
            if excess <= 0:
                return
            oldest = next(iter(self._cache))
            evicted = min(excess, self._cache[oldest])
            self._cached_tokens -= evicted
            self._cache[oldest] -= evicted
            if not self._cache[oldest]:
                del self._cache[oldest]

    def _leave(self, call):
        call.made = self.made(call)
        self._running.remove(call)
        self._used -= call.context + call.made

    def _end(self, call):
        if call in self._running:
            self._leave(call)
            self._cached_tokens += call.context + call.made - self._cache.pop(call.sample, 0)
            self._cache[call.sample] = call.context + call.made
        else:
            self._backlog.remove(call)
        call.done(call)
