"""Decides which of a worker's samples may use its engine now. The others wait, in order of priority.

A sample is live from its first turn until it leaves, also while it is at a tool, since the engine keeps its cache.
Another starts only if the live ones would still fit the engine's KV memory after the growth that is expected of them.
If they outgrow it anyway, the episodes of lowest priority are held back whole, so that the others keep their caches.
"""

import heapq
import itertools
import math
from dataclasses import dataclass

from rollout_service.core.messages import EngineLoad

# A sample's group and attempt. The lowest goes first, and groups are numbered in the order of their deadlines.
Priority = tuple[int, int]

FADE = 0.995  # of what is learned, with each sample: lengths drift as the model learns
# The share of each new value in three moving means.
PROMPT_SMOOTHING = 0.05
TURN_SMOOTHING = 0.02
UNSHARED_SMOOTHING = 0.1

# Some requests may wait inside the engine, so that it never waits for the next.
MIN_ENGINE_BACKLOG = 2
ENGINE_BACKLOG_SHARE = 1 / 16  # of those that are running
LIMIT_GROWTH = 1.25  # of the limit on running samples, with each load report that shows no more than that

SPARE_TURNS = 0.7  # memory kept free for each live episode, in turns' growth, against chance
CACHE_SHARE = 0.4  # of memory. Beyond that, tools take so long that caches idle the engine more than they save it
# When memory is short, the samples of lowest priority that hold this many times the excess may be held back.
YIELD_MARGIN = 4

MEMORY_BETWEEN_READINGS = 0.02  # the share that the running samples may take unseen
MIN_READING_SECONDS = 0.25
MAX_READING_SECONDS = 1


@dataclass(slots=True)
class _ScheduledSample:
    """A sample's sizes, in tokens."""

    prompt: int  # the context of its first turn here
    context: int  # that of its latest turn
    tokens: int  # that context, and the turn's own tokens once it has ended
    began: float = 0.0  # when its latest turn did
    live: bool = False


_HeapEntry = tuple[Priority, int, _ScheduledSample]  # the number keeps samples from being compared


class _Growth:
    """Running estimates of a sample's tokens: how many it begins with, and gains over its life and with each turn."""

    def __init__(self, max_new_tokens: int) -> None:
        # Fading sums of tokens and of samples. They begin with a cautious guess, worth one sample.
        self._gained = max_new_tokens / 2
        self._ended = 1.0
        self.prompt = 0.0
        self.per_turn = 0.0

    def began(self, prompt: int) -> None:
        self.prompt += (prompt - self.prompt) * (PROMPT_SMOOTHING if self.prompt else 1)

    def turned(self, tokens: int) -> None:
        self.per_turn += (tokens - self.per_turn) * (TURN_SMOOTHING if self.per_turn else 1)

    def ended(self, tokens: int) -> None:
        self._gained = self._gained * FADE + tokens
        self._ended = self._ended * FADE + 1

    def per_sample(self, gained_by_the_live: float) -> float:
        """Estimates the tokens that a sample gains in its life, which is never 0.

        Short samples end first, so the tokens of those that have not ended count too.
        """
        return (self._gained + max(gained_by_the_live, 0)) / self._ended + 1


class Scheduler:
    """Lets samples' turns begin, in order of priority, as far as an engine's slots and KV memory allow.

    For each turn, a sample calls `ask`, waits until `start` names it, and calls `turn_ended`. At last it calls `leave`.
    `memory` is in tokens, or None for an engine that reports none. Then only its slots count.
    """

    def __init__(self, slots: int, memory: int | None, max_new_tokens: int) -> None:
        self._slots = slots
        self._memory = memory
        self._growth = _Growth(max_new_tokens)
        self._samples: dict[Priority, _ScheduledSample] = {}
        self._running: set[Priority] = set()
        # Two heaps, which keep the entries of samples that have left until they come up.
        self._waiting: list[_HeapEntry] = []  # not live, so in need of memory too
        self._returning: list[_HeapEntry] = []  # live, and only in need of a slot
        self._tie_breaker = itertools.count()
        # Sums over the live samples, so that a decision does not visit them.
        self._live = 0
        self._prompts = 0
        self._cached = 0  # the tokens of those that are not running
        self._running_contexts = 0
        self._running_began = 0.0
        # From the engine's load reports.
        self._speed = 0.0  # tokens a second for each sample
        self._correction = 0.0  # the engine's count of the running tokens, less the estimate
        self._unshared = 1.0  # the share of the samples' tokens that take memory of their own
        self._running_limit = float(slots)  # how many it takes before its own backlog grows

    def ask(self, priority: Priority, context: int, now: float) -> None:
        """Queues a sample's next turn, which has `context` tokens of context."""
        sample = self._samples.get(priority)
        if not sample:
            sample = _ScheduledSample(prompt=context, context=context, tokens=context)
            self._samples[priority] = sample
            self._growth.began(context)
            heapq.heappush(self._waiting, (priority, next(self._tie_breaker), sample))
            return
        self._growth.turned(max(context - sample.context, 0))
        self._cached += context - sample.tokens
        sample.context = context
        sample.tokens = context
        if self._must_yield(priority, now):
            self._forget_cache(sample)
        heap = self._returning if sample.live else self._waiting
        heapq.heappush(heap, (priority, next(self._tie_breaker), sample))

    def start(self, now: float) -> list[Priority]:
        """Returns the samples whose turns begin now, and counts them as running."""
        started = []
        while len(self._running) < self._slots:
            priority = self._take_next(now)
            if priority is None:
                break
            sample = self._samples[priority]
            sample.began = now
            self._cached -= sample.tokens
            self._running_contexts += sample.context
            self._running_began += now
            self._running.add(priority)
            started.append(priority)
        return started

    def turn_ended(self, priority: Priority, made: int, now: float) -> None:
        """Frees the slot of a sample whose turn has `made` so many tokens. The sample stays live."""
        sample = self._samples[priority]
        # The load report counted the tokens that it really had, and this is what the estimate took them for.
        self._correction += self._speed * (now - sample.began) - made
        self._stop(priority, sample)
        sample.tokens += made
        self._cached += made

    def leave(self, priority: Priority, finished: bool) -> None:
        """Forgets a sample that wants no more turns. If it has `finished`, its growth goes into the estimate."""
        sample = self._samples.pop(priority, None)
        if not sample:
            return
        if priority in self._running:
            self._stop(priority, sample)
        if sample.live:
            self._forget_cache(sample)
        if finished:
            self._growth.ended(max(sample.tokens - sample.prompt, 0))  # an agent may have shortened its context

    def read(self, load: EngineLoad, speed: float, now: float) -> None:
        """Corrects the estimate of memory by the engine's own count, which knows of shared prefixes and retractions."""
        self._speed = speed
        self._correction = 0.0
        # An engine may keep a reserve that it does not report. Its backlog shows when that is reached.
        allowed_backlog = max(int(load.running * ENGINE_BACKLOG_SHARE), MIN_ENGINE_BACKLOG)
        if load.waiting > allowed_backlog:
            self._running_limit = min(load.running + allowed_backlog, self._slots)
        else:
            self._running_limit = min(self._running_limit * LIMIT_GROWTH + 1, self._slots)
        # Only a report that counts most of the running samples is used. A paused engine counts none.
        if self._running and 2 * load.running > len(self._running):
            estimate = self._running_tokens(now)
            counted = load.used_tokens * (1 + load.waiting / load.running)  # as if the waiting ones ran too
            self._correction = counted - estimate
            self._unshared += (min(counted / estimate, 1) - self._unshared) * UNSHARED_SMOOTHING

    def room(self, now: float) -> int:
        """Returns the engine's room: the samples that it is running, and the new ones that would fit."""
        if not self._memory:
            return self._slots
        free_room = 0.0
        if len(self._samples) <= self._live:  # or some wait for memory already
            # A new sample is counted with its prompt, and a third of what it will gain.
            tokens_each = self._growth.prompt * self._unshared + self._per_sample(now) / 3
            free_room = max((self._memory - self._peak(now, newcomer=0)) // tokens_each, 0)
        return max(int(min(len(self._running) + free_room, self._running_limit)), 1)

    def seconds_between_readings(self) -> float:
        """Returns the wait until the next load report, which is shorter the faster the running samples fill memory."""
        if not self._memory:
            return MAX_READING_SECONDS
        tokens_a_second = self._speed * len(self._running)
        if not tokens_a_second:
            return MIN_READING_SECONDS
        seconds = MEMORY_BETWEEN_READINGS * self._memory / tokens_a_second
        return min(max(seconds, MIN_READING_SECONDS), MAX_READING_SECONDS)

    def _take_next(self, now: float) -> Priority | None:
        """Pops a live sample that waits, or else the first new one if it fits. No later one may pass that."""
        for heap in (self._returning, self._waiting):
            while heap:
                priority, _, sample = heap[0]
                if self._samples.get(priority) is sample:
                    break
                heapq.heappop(heap)  # it has left
        if self._returning:
            return heapq.heappop(self._returning)[0]
        if not self._waiting:
            return None
        _, _, sample = self._waiting[0]
        if not self._fits(sample, now):
            return None
        sample.live = True
        self._live += 1
        self._prompts += sample.prompt
        self._cached += sample.tokens
        return heapq.heappop(self._waiting)[0]

    def _fits(self, sample: _ScheduledSample, now: float) -> bool:
        if not self._memory or not self._running:  # an idle engine has nothing to lose
            return True
        return len(self._running) < self._running_limit and self._peak(now, sample.tokens) <= self._memory

    def _peak(self, now: float, newcomer: int) -> float:
        """Estimates the most memory that the live samples and a newcomer will need, if no other joins them.

        A sample is taken to be as likely to end with one token as with any other. The total then rises until the mean
        sample holds as many tokens as a sample gains in its life, and falls from there. `newcomer` is in tokens, and 0
        if there is none.
        """
        count = len(self._running) + (self._live - len(self._running)) * self._share_kept()
        if newcomer:
            count += 1
        tokens = self._live_tokens(now) + newcomer * self._unshared
        lifetimes = count * self._per_sample(now)
        peak = lifetimes * math.exp(tokens / lifetimes - 1) if tokens < lifetimes else tokens
        return peak + SPARE_TURNS * count * self._growth.per_turn

    def _must_yield(self, priority: Priority, now: float) -> bool:
        """Whether memory is short and this sample is among the last in priority, so that it gives up its cache.

        Waiting for the very last sample to ask would take too long.
        """
        if not self._memory:
            return False
        excess = self._live_tokens(now) - self._memory
        if excess <= 0:
            return False
        later = sum(each.tokens for other, each in self._samples.items() if each.live and other > priority)
        return later * self._unshared < YIELD_MARGIN * excess

    def _per_sample(self, now: float) -> float:
        """Estimates the tokens that a sample gains in its life."""
        return self._growth.per_sample(self._running_tokens(now) + self._cached - self._prompts)

    def _live_tokens(self, now: float) -> float:
        """Estimates the memory that the live samples hold, in tokens."""
        return max(self._running_tokens(now) + self._correction, 0) + self._cached * self._unshared * self._share_kept()

    def _share_kept(self) -> float:
        """Returns the share of the caches of episodes at tools that counts as held, to stay within `CACHE_SHARE`."""
        return min(CACHE_SHARE * (self._memory or 0) / (self._cached * self._unshared + 1), 1)

    def _running_tokens(self, now: float) -> float:
        """Estimates the running samples' tokens from their contexts and the engine's speed, as nothing is streamed."""
        return self._running_contexts + self._speed * (now * len(self._running) - self._running_began)

    def _stop(self, priority: Priority, sample: _ScheduledSample) -> None:
        self._running.remove(priority)
        self._running_contexts -= sample.context
        self._running_began -= sample.began
        self._cached += sample.tokens
        if not self._running:
            self._correction = 0.0
            self._running_began = 0.0  # so that rounding does not add up

    def _forget_cache(self, sample: _ScheduledSample) -> None:
        """Stops counting a sample as live, so that it must fit into memory anew for another turn."""
        sample.live = False
        self._live -= 1
        self._prompts -= sample.prompt
        self._cached -= sample.tokens
