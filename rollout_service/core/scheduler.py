"""Which of a worker's samples may use its engine now. The others wait here, in the order in which they are due.

A sample is live from its first turn until it leaves, also while it is at a tool, since the engine keeps its cache.
Another starts only if the live ones would still fit the engine's KV memory after the growth that is expected of them.
If they outgrow it anyway, the episodes that are due last are held back whole, so that the others keep their caches.
"""

import heapq
import itertools
import math
from dataclasses import dataclass

from rollout_service.core.messages import Reading

Due = tuple[int, int]  # group and request: groups are numbered in the order of their deadlines

FADE = 0.995  # of what is learned, with each sample: lengths drift as the model learns
ENGINE_LINE = 2  # requests that may wait inside the engine, so that it never waits for the next
SPARE_TURNS = 0.7  # memory kept free for each live episode, in turns' growth, against chance
CACHE_SHARE = 0.4  # of memory. Beyond that, tools take so long that caches idle the engine more than they save it


@dataclass(slots=True)
class _Sample:
    prompt: int
    context: int  # of its latest turn
    tokens: int  # that context, and the turn's own tokens once it has ended
    began: float = 0.0
    live: bool = False


_Entry = tuple[Due, int, _Sample]


class _Growth:
    """How many tokens a sample begins with, and gains over its life and with each turn."""

    def __init__(self, max_new_tokens: int) -> None:
        self._gained = max_new_tokens / 2
        self._ended = 1.0  # a cautious guess, worth one sample
        self.prompt = self.per_turn = 0.0

    def began(self, prompt: int) -> None:
        self.prompt += (prompt - self.prompt) * (0.05 if self.prompt else 1)

    def turned(self, tokens: int) -> None:
        self.per_turn += (tokens - self.per_turn) * (0.02 if self.per_turn else 1)

    def ended(self, tokens: int) -> None:
        self._gained = self._gained * FADE + tokens
        self._ended = self._ended * FADE + 1

    def per_sample(self, gained_by_the_live: float) -> float:
        """Short samples end first, so the tokens of those that have not ended count too."""
        return (self._gained + max(gained_by_the_live, 0)) / self._ended + 1


class Scheduler:
    """`memory` is None for an engine that reports none. Then only its slots count."""

    def __init__(self, slots: int, memory: int | None, max_new_tokens: int) -> None:
        self._slots = slots
        self._memory = memory
        self._growth = _Growth(max_new_tokens)
        self._samples: dict[Due, _Sample] = {}
        self._running: set[Due] = set()
        # Two heaps, which keep the entries of samples that have left until they come up.
        self._waiting: list[_Entry] = []
        self._returning: list[_Entry] = []  # live, and only in need of a slot
        self._asked = itertools.count()
        # Sums over the live samples, so that a decision does not visit them.
        self._live = self._prompts = self._running_contexts = self._cached = 0
        self._beginnings = 0.0
        # From the engine's last reading.
        self._speed = self._correction = 0.0
        self._unshared = 1.0  # the share of the samples' tokens that take memory of their own
        self._engine_takes = float(slots)

    def ask(self, due: Due, context: int, now: float) -> None:
        """The sample wants a turn, with so many tokens of context."""
        sample = self._samples.get(due)
        if not sample:
            self._samples[due] = sample = _Sample(context, context, context)
            self._growth.began(context)
            heapq.heappush(self._waiting, (due, next(self._asked), sample))
            return
        self._growth.turned(max(context - sample.context, 0))
        self._cached += context - sample.tokens
        sample.context = sample.tokens = context
        if self._must_yield(due, now):
            self._forget_cache(sample)
        heapq.heappush(self._returning if sample.live else self._waiting, (due, next(self._asked), sample))

    def start(self, now: float) -> list[Due]:
        """The samples whose turn begins now."""
        started = []
        while len(self._running) < self._slots and (due := self._next(now)):
            sample = self._samples[due]
            sample.began = now
            self._cached -= sample.tokens
            self._running_contexts += sample.context
            self._beginnings += now
            self._running.add(due)
            started.append(due)
        return started

    def turn_ended(self, due: Due, made: int, now: float) -> None:
        sample = self._samples[due]
        # The reading counted the tokens that it really had, and this is what the estimate took them for.
        self._correction += self._speed * (now - sample.began) - made
        self._stop(due, sample)
        sample.tokens += made
        self._cached += made

    def leave(self, due: Due, finished: bool) -> None:
        """The sample wants no more turns. Only one that has `finished` shows how far samples grow."""
        if not (sample := self._samples.pop(due, None)):
            return
        if due in self._running:
            self._stop(due, sample)
        if sample.live:
            self._forget_cache(sample)
        if finished:
            self._growth.ended(sample.tokens - sample.prompt)

    def read(self, load: Reading, speed: float, now: float) -> None:
        """Corrects the estimate by the engine's own count, which knows of shared prefixes and retractions."""
        self._speed = speed
        self._correction = 0.0
        # SGLang keeps a reserve that it does not report. Its line shows when that is reached.
        line = max(load.running // 16, ENGINE_LINE)
        if load.waiting > line:
            self._engine_takes = min(load.running + line, self._slots)
        else:
            self._engine_takes = min(self._engine_takes * 1.25 + 1, self._slots)
        if self._running and 2 * load.running > len(self._running):  # it counts none while it is paused
            estimate = self._running_tokens(now)
            counted = load.used_tokens * (1 + load.waiting / load.running)
            self._correction = counted - estimate
            self._unshared += (min(counted / estimate, 1) - self._unshared) * 0.1

    def places(self, now: float) -> int:
        """How many samples the engine could run now: those that it does, and the new ones that would fit."""
        if not self._memory:
            return self._slots
        fresh = self._growth.prompt * self._unshared + self._per_sample(now) / 3
        free = 0 if len(self._samples) > self._live else (self._memory - self._peak(now, 0)) // fresh
        return max(int(min(len(self._running) + max(free, 0), self._engine_takes)), 1)

    def seconds_between_readings(self) -> float:
        """The time in which the running samples take another 2% of the memory, within bounds."""
        if not self._memory:
            return 1
        rate = self._speed * len(self._running)
        return min(max(0.02 * self._memory / rate, 0.25), 1) if rate else 0.25

    def _next(self, now: float) -> Due | None:
        for heap in (self._returning, self._waiting):
            while heap and self._samples.get(heap[0][0]) is not heap[0][2]:
                heapq.heappop(heap)
        if self._returning:
            return heapq.heappop(self._returning)[0]
        if not self._waiting or not self._fits(sample := self._waiting[0][2], now):
            return None
        sample.live = True
        self._live += 1
        self._prompts += sample.prompt
        self._cached += sample.tokens
        return heapq.heappop(self._waiting)[0]

    def _fits(self, sample: _Sample, now: float) -> bool:
        if not self._memory or not self._running:  # an idle engine has nothing to lose
            return True
        return len(self._running) < self._engine_takes and self._peak(now, sample.tokens) <= self._memory

    def _peak(self, now: float, newcomer: int) -> float:
        """The most memory that the live samples and a newcomer are expected to need, if no other joins them.

        A sample is taken to be as likely to end with one token as with any other. The total then rises until
        the mean sample holds as many tokens as a sample gains in its life, and falls from there.
        """
        count = len(self._running) + (self._live - len(self._running)) * self._share_kept() + (1 if newcomer else 0)
        tokens = self._live_tokens(now) + newcomer * self._unshared
        lifetimes = count * self._per_sample(now)
        peak = lifetimes * math.exp(tokens / lifetimes - 1) if tokens < lifetimes else tokens
        return peak + SPARE_TURNS * count * self._growth.per_turn

    def _must_yield(self, due: Due, now: float) -> bool:
        """Whether memory is short and this is among the samples due last. Waiting for the very last takes too long."""
        if not self._memory or (excess := self._live_tokens(now) - self._memory) <= 0:
            return False
        later = sum(each.tokens for other, each in self._samples.items() if each.live and other > due)
        return later * self._unshared < 4 * excess

    def _per_sample(self, now: float) -> float:
        return self._growth.per_sample(self._running_tokens(now) + self._cached - self._prompts)

    def _live_tokens(self, now: float) -> float:
        return max(self._running_tokens(now) + self._correction, 0) + self._cached * self._unshared * self._share_kept()

    def _share_kept(self) -> float:
        """Of the caches of the episodes that are at a tool."""
        return min(CACHE_SHARE * (self._memory or 0) / (self._cached * self._unshared + 1), 1)

    def _running_tokens(self, now: float) -> float:
        return self._running_contexts + self._speed * (now * len(self._running) - self._beginnings)

    def _stop(self, due: Due, sample: _Sample) -> None:
        self._running.remove(due)
        self._running_contexts -= sample.context
        self._beginnings -= sample.began
        self._cached += sample.tokens
        if not self._running:
            self._correction = self._beginnings = 0.0

    def _forget_cache(self, sample: _Sample) -> None:
        sample.live = False
        self._live -= 1
        self._prompts -= sample.prompt
        self._cached -= sample.tokens
