"""Which engine makes which sample, and what happens to a sample when its engine fails.

A group usually stays on one engine, for its prefix cache. When an engine crashes, any of its samples may be the cause,
so one that has seen two faults becomes a suspect. Suspects are tried together, and a trial that meets a fault
is halved. Only faults in a trial of its own count against a group, so a poisonous row fails alone.

An attempt is one sample's stay at one worker. Each start has a new attempt number, so a late event about an earlier
stay finds nothing, and is ignored.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout_service.core.commands import Command, Relay, Send
from rollout_service.core.messages import Abort, Generate, Recall, Scored
from rollout_service.core.open_group import OpenGroup

FAULTS_BEFORE_TRIAL = 2
FAULTS_BEFORE_FAILING = FAULTS_BEFORE_TRIAL + 3  # the culprit must fail alone three times

# A worker's backlog must last from one report to the next, so it follows how many samples a report tells of.
BACKLOG_FADE = 0.8  # with each report
MIN_BACKLOG_SHARE = 1 / 8  # of the engine's room
MAX_BACKLOG_SHARE = 2

# The fullness up to which an engine is sent samples. One that has lost time already joins even a full backlog,
# where it has priority over the rest.
FULL = 1
FULL_FOR_A_RETRY = 2

MAX_GROUP_SHARE = 1 / 4  # of an engine's slots, for the samples of a group that are sent at once
_NO_ENGINE = -1


@dataclass(slots=True, eq=False)
class _DispatchedSample:
    """The dispatcher's record of one sample, over all its attempts."""

    group: OpenGroup
    index: int  # within the group
    faults: int = 0
    engine: int = _NO_ENGINE  # where it is, or last was
    trial: list[OpenGroup] | None = None  # the suspects that it was last tried with
    begun: bytes = b""  # what it had when it was last moved
    host: int | None = None  # the engine that it is relayed to


@dataclass(slots=True)
class Workload:
    """The samples that one engine has been given, and its limits on getting more. Only `Dispatcher` changes it."""

    capacity: int = 0  # its slots, or 0 while the engine takes no new samples
    room: int = 1  # samples that it could run now, as its memory allows
    backlog: float = 0  # samples that should wait at the worker, so that free room need not wait for the assembler
    quota: float | None = None  # for a slow engine, how many more new samples it may have; None for any other
    relays: bool = False  # whether any of its samples may be relayed
    generating: set[int] = field(default_factory=set)  # attempts that have a slot or wait for one
    scoring: set[int] = field(default_factory=set)  # attempts that wait for a reward or an environment

    @property
    def empty(self) -> bool:
        return not self.generating and not self.scoring

    @property
    def takes_samples(self) -> bool:
        return self.capacity > 0 and self.quota != 0

    @property
    def healthy(self) -> bool:
        return self.capacity > 0 and self.quota is None

    @property
    def fullness(self) -> float:
        """The engine's samples as a share of its room and its backlog together."""
        backlog = max(int(self.room * MIN_BACKLOG_SHARE), int(self.backlog), 1)
        return len(self.generating) / (self.room + backlog)


class Dispatcher:
    """Sends samples to the least full engine, and follows each until it is scored or given up."""

    def __init__(self, emit: Callable[[Command], None], *, whole_groups: bool, on_policy: bool) -> None:
        self._emit = emit
        self._whole_groups = whole_groups  # whether a group's samples start together and are run again together
        self._on_policy = on_policy
        self._loads: list[Workload] = []  # by engine
        # A heap of fullness and engine. Each change of a load calls `_rank`, and `_pick` skips outdated entries.
        self._lightest: list[tuple[float, int]] = []
        # A sample is in one of these three until it is scored.
        self._waiting: deque[_DispatchedSample] = deque()
        self._sent: dict[int, _DispatchedSample] = {}  # by attempt
        self._suspects: dict[OpenGroup, list[_DispatchedSample]] = {}  # a group stays here while its trial runs
        self._trials: deque[list[OpenGroup]] = deque()  # the first is running
        self._last_attempt = 0

    @property
    def narrowing_down(self) -> bool:
        """Whether a fault now would halve the groups that are suspected of crashing engines."""
        if not self._trials:
            return False
        trial = self._trials[0]
        return len(trial) > 1 and any(group.attempts for group in trial)

    @property
    def has_room(self) -> bool:
        """Whether any engine would be sent another sample, if there were one."""
        engine = self._pick()
        return engine is not None and self._loads[engine].fullness < FULL

    @property
    def idleness(self) -> float:
        """The share of the healthy engines' room that is empty."""
        loads = [load for load in self._loads if load.healthy]
        if not loads:
            return 0.0
        empty = sum(max(load.room - len(load.generating), 0) for load in loads)
        return empty / sum(load.room for load in loads)

    def add_engine(self) -> Workload:
        """Adds an engine with the next number, and returns its workload. It gets no samples until it has a capacity."""
        self._loads.append(Workload())
        return self._loads[-1]

    def set_room(self, engine: int, room: int, finished: int = 0) -> None:
        """Sets an engine's room, and sizes its backlog by `finished`: the slots freed since its last report."""
        load = self._loads[engine]
        load.room = room
        load.backlog = min(max(finished, BACKLOG_FADE * load.backlog), MAX_BACKLOG_SHARE * room)
        self._rank(engine)

    def set_quota(self, engine: int, quota: float | None) -> None:
        if quota != self._loads[engine].quota:
            self._loads[engine].quota = quota
            self._rank(engine)

    def set_capacity(self, engine: int, capacity: int) -> None:
        """Sets an engine's usable slots. With 0, it gets no new samples."""
        if capacity != self._loads[engine].capacity:
            self._loads[engine].capacity = capacity
            self._rank(engine)

    def fill(self, next_group: Callable[[], OpenGroup | None]) -> None:
        """Starts samples until every engine is full, asking for another group only when no sample is waiting."""
        self._try_suspects()
        while True:
            engine = self._pick()
            if engine is None or self._loads[engine].fullness >= self._fullness_limit():
                return
            if self._waiting:
                self._start_waiting(engine)
                continue
            group = next_group()
            if not group:
                return
            self._waiting.extend(_DispatchedSample(group, index) for index in range(len(group.seeds)))

    def moved(self, attempt: int, *, in_slot: bool, tokens: int = 0) -> None:
        """Notes that a sample has left its engine slot with `tokens` more, or wants one again for its next turn."""
        if sample := self._sent.get(attempt):
            sample.group.generated_tokens += tokens
            load = self._loads[sample.engine]
            left = load.scoring if in_slot else load.generating
            joined = load.generating if in_slot else load.scoring
            left.discard(attempt)
            joined.add(attempt)
            self._rank(sample.engine)

    def scored(self, result: Scored) -> OpenGroup | None:
        """Adds the result to its group and returns that, or None if the attempt has been given up."""
        sample = self._release(result.attempt)
        if not sample:
            return None
        group = sample.group
        group.results[sample.index] = result
        if group.complete:
            self._suspects.pop(group, None)
        return group

    def group_of(self, attempt: int) -> OpenGroup | None:
        """Returns an attempt's group, or None if the attempt has been given up."""
        sample = self._sent.get(attempt)
        return sample.group if sample else None

    def retry(self, attempt: int, *, fault: bool) -> OpenGroup | None:
        """Queues a sample to run again. Returns its group if that has had too many faults."""
        sample = self._release(attempt)
        if not sample:
            return None
        if fault:
            self._blame(sample)
        if sample.faults < FAULTS_BEFORE_TRIAL:
            self._waiting.appendleft(sample)
        else:
            self._suspects.setdefault(sample.group, []).append(sample)
        return sample.group if sample.faults >= FAULTS_BEFORE_FAILING else None

    def recall(self, engine: int, chosen: Callable[[OpenGroup], bool]) -> None:
        """Asks an engine's worker to hand back the samples of the chosen groups. It can be asked again."""
        for attempt in sorted(self._loads[engine].generating):
            if chosen(self._sent[attempt].group):
                self._emit(Send(engine, Recall(attempt)))

    def recalled(self, attempt: int, begun: bytes) -> None:
        """Queues a sample that its worker has handed back. It is the next to start, from the tokens that it has."""
        if sample := self._release(attempt):
            sample.begun = begun
            self._waiting.appendleft(sample)

    def relay(self, engine: int, chosen: Callable[[OpenGroup], bool]) -> None:
        """Shares the chosen groups' further turns among the healthy engines. Each call replaces hosts that failed."""
        load = self._loads[engine]
        # Relayed samples stay so after their engine has recovered, so their hosts are watched until it is empty.
        if load.quota is not None:
            load.relays = True
        elif load.empty:
            load.relays = False
        if not load.relays:
            return
        healthy = [index for index, other in enumerate(self._loads) if other.healthy and index != engine]
        hosts = {}
        for attempt in sorted(load.generating | load.scoring):
            sample = self._sent[attempt]
            if sample.host is not None or chosen(sample.group):
                if sample.host not in healthy:
                    sample.host = healthy[attempt % len(healthy)] if healthy else None
                hosts[attempt] = sample.host
        if hosts:
            self._emit(Relay(engine, hosts))

    def evacuate(self, engine: int, *, fault: bool) -> list[OpenGroup]:
        """Moves every sample off an engine. Returns the groups that have had too many faults."""
        load = self._loads[engine]
        # Newest first, since each goes to the front of those waiting.
        attempts = sorted(load.generating | load.scoring, reverse=True)
        for attempt in attempts:
            self._emit(Send(engine, Abort(attempt)))
        # A sample that had left its slot cannot have caused the fault, but a whole group must stay together.
        blamed = set(load.generating)
        if self._whole_groups:
            blamed = {sibling for attempt in blamed for sibling in self._sent[attempt].group.attempts}
        failed: list[OpenGroup] = []
        for attempt in attempts:
            group = self.retry(attempt, fault=fault and attempt in blamed)
            if group and group not in failed:
                failed.append(group)
        return failed

    def cancel(self, group: OpenGroup) -> None:
        """Gives up the group. Those of its samples that are waiting are dropped when they are next in line."""
        group.cancelled = True
        self._suspects.pop(group, None)
        for attempt in list(group.attempts):
            self._emit(Send(self._sent[attempt].engine, Abort(attempt)))
            self._release(attempt)

    def _fullness_limit(self) -> float:
        if self._waiting and self._waiting[0].engine != _NO_ENGINE:
            return FULL_FOR_A_RETRY
        return FULL

    def _try_suspects(self) -> None:
        """Starts the samples of the first trial, however full the engines are."""
        while self._trials and not any(group in self._suspects for group in self._trials[0]):
            self._trials.popleft()
        if not self._trials:
            if not self._suspects:
                return
            self._trials.append(list(self._suspects))
        trial = self._trials[0]
        for group in trial:
            samples = self._suspects.get(group)
            if not samples:
                continue
            engine = self._pick_other_than(samples[0].engine)
            if engine is not None:
                for sample in samples:
                    sample.trial = trial
                self._start(samples, engine)
                samples.clear()

    def _blame(self, sample: _DispatchedSample) -> None:
        """Counts a fault against the sample, or halves its trial. The first sample to tell of it does the halving."""
        if sample.trial is None or len(sample.trial) == 1:
            sample.faults += 1
        elif self._trials and sample.trial is self._trials[0]:
            trial = self._trials.popleft()
            half = len(trial) // 2
            self._trials.appendleft(trial[half:])
            self._trials.appendleft(trial[:half])

    def _start_waiting(self, engine: int) -> None:
        """Starts the first waiting sample, with those of its group that may go with it."""
        first = self._waiting.popleft()
        ran_before = first.engine != _NO_ENGINE
        if ran_before and (first.engine == engine or not self._loads[engine].healthy):
            other = self._pick_other_than(first.engine)
            if other is not None:
                engine = other
        samples = [first]
        most = self._most_at_once(self._loads[engine])
        while self._waiting and self._waiting[0].group is first.group and len(samples) < most:
            samples.append(self._waiting.popleft())
        if not first.group.cancelled:
            self._start(samples, engine)

    def _most_at_once(self, load: Workload) -> float:
        """Returns how many samples of one group the engine is sent before the lightest is picked again."""
        if self._whole_groups:
            return math.inf
        if self._on_policy:
            # The whole fleet waits for the longest group, whose samples would slow each other on one engine.
            return 1
        return min(max(int(load.capacity * MAX_GROUP_SHARE), 1), load.quota or math.inf)

    def _start(self, samples: list[_DispatchedSample], engine: int) -> None:
        group = samples[0].group
        load = self._loads[engine]
        generate = Generate(
            group_id=group.group_id,
            row=group.row,
            evaluation=group.evaluation,
            lineage=group.lineage,
            least_version=group.least_version,
            seeds={},
            max_new_tokens=group.max_new_tokens,
        )
        for sample in samples:
            self._last_attempt += 1
            attempt = self._last_attempt
            sample.engine = engine
            sample.host = None
            self._sent[attempt] = sample
            generate.seeds[attempt] = group.seeds[sample.index]
            if sample.begun:
                generate.begun[attempt] = sample.begun
        group.attempts.update(generate.seeds)
        load.generating.update(generate.seeds)
        if load.quota:
            load.quota = max(load.quota - len(samples), 0)
        self._rank(engine)
        self._emit(Send(engine, generate))

    def _release(self, attempt: int) -> _DispatchedSample | None:
        """Ends the attempt. Returns its sample, or None if it had ended already."""
        if sample := self._sent.pop(attempt, None):
            sample.group.attempts.remove(attempt)
            load = self._loads[sample.engine]
            load.scoring.discard(attempt)
            if attempt in load.generating:
                load.generating.remove(attempt)
                self._rank(sample.engine)
        return sample

    def _rank(self, engine: int) -> None:
        mostly_outdated = len(self._lightest) > 4 * len(self._loads) + 64
        if mostly_outdated:  # a sorted list is a heap
            self._lightest = sorted((load.fullness, at) for at, load in enumerate(self._loads) if load.takes_samples)
        elif self._loads[engine].takes_samples:
            heapq.heappush(self._lightest, (self._loads[engine].fullness, engine))

    def _pick(self) -> int | None:
        """Returns the least full engine that takes samples."""
        while self._lightest:
            fullness, engine = self._lightest[0]
            load = self._loads[engine]
            if load.takes_samples and load.fullness == fullness:
                return engine
            heapq.heappop(self._lightest)
        return None

    def _pick_other_than(self, avoided: int) -> int | None:
        """Returns the least full healthy engine. `avoided`, or a slow engine, is taken only if there is no other."""
        others = [(load.fullness, index) for index, load in enumerate(self._loads) if load.healthy and index != avoided]
        return min(others)[1] if others else self._pick()
