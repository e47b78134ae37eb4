"""Which engine makes which sample, and what happens to a sample when its engine fails.

A group usually stays on one engine, for its prefix cache. When an engine crashes, any of its samples may be the cause,
so one that has seen two faults becomes a suspect. Suspects are tried together, and a trial that meets a fault
is halved. Only faults in a trial of its own count against a group, so a poisonous row fails alone.

A request is one sample's stay at one worker. Each start has a new request number, so a late event about an earlier
stay finds nothing, and is ignored.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout_service.core.commands import Command, Relay, Send
from rollout_service.core.messages import Abort, Generate, Recall, Scored
from rollout_service.core.open_group import OpenGroup

FAULTS_BEFORE_TRIAL = 2
FAULTS_BEFORE_FAILING = FAULTS_BEFORE_TRIAL + 3  # the culprit must fail alone three times

# A worker's backlog must last from one report to the next, so it follows how many samples a report tells of.
BACKLOG_FADE = 0.8  # with each report
MIN_BACKLOG_SHARE = 1 / 8  # of the engine's places
MAX_BACKLOG_SHARE = 2

# The fullness up to which an engine is sent samples. One that has lost time already joins even a full backlog,
# where it is due before the rest.
FULL = 1
FULL_FOR_A_RETRY = 2

MAX_GROUP_SHARE = 1 / 4  # of an engine's slots, for the samples of a group that are sent at once
_NO_ENGINE = -1


@dataclass(slots=True, eq=False)
class _DispatchedSample:
    """One sample, through all the requests that it takes to make it."""

    group: OpenGroup
    index: int  # within the group
    faults: int = 0
    engine: int = _NO_ENGINE  # where it is, or last was
    trial: list[OpenGroup] | None = None  # the suspects that it was last tried with
    begun: bytes = b""  # what it had when it was last moved
    host: int | None = None  # the engine that it is relayed to


@dataclass(slots=True)
class _EngineLoad:
    """What one engine has been given, and how much more it may get."""

    capacity: int = 0  # its slots, or 0 while the engine takes no new samples
    places: int = 1  # samples that it could run now, as its memory allows
    backlog: float = 0  # samples that should wait at the worker, so that a free place need not wait for the assembler
    quota: float | None = None  # for a slow engine, how many more new samples it may have; None for any other
    relays: bool = False  # whether any of its samples may be relayed
    generating: set[int] = field(default_factory=set)  # requests that have a slot or wait for one
    scoring: set[int] = field(default_factory=set)  # requests that wait for a reward or an environment

    @property
    def takes_samples(self) -> bool:
        return self.capacity > 0 and self.quota != 0

    @property
    def healthy(self) -> bool:
        return self.capacity > 0 and self.quota is None

    @property
    def fullness(self) -> float:
        """1 when it has a sample for every place, and its backlog too."""
        backlog = max(int(self.places * MIN_BACKLOG_SHARE), int(self.backlog), 1)
        return len(self.generating) / (self.places + backlog)


class Dispatcher:
    """Sends samples to the lightest engine, and follows each until it is scored or given up."""

    def __init__(self, emit: Callable[[Command], None], *, whole_groups: bool, on_policy: bool) -> None:
        """With `whole_groups`, a group's samples start together and are run again together."""
        self._emit = emit
        self._whole_groups = whole_groups
        self._on_policy = on_policy
        self._loads: defaultdict[int, _EngineLoad] = defaultdict(_EngineLoad)
        # A heap of fullness and engine. Each change of a load calls `_rank`, and `_pick` skips outdated entries.
        self._lightest: list[tuple[float, int]] = []
        # A sample is in one of these three until it is scored.
        self._waiting: deque[_DispatchedSample] = deque()
        self._sent: dict[int, _DispatchedSample] = {}  # by request
        self._suspects: dict[OpenGroup, list[_DispatchedSample]] = {}  # a group stays here while its trial runs
        self._trials: deque[list[OpenGroup]] = deque()  # the first is running
        self._last_request = 0

    @property
    def narrowing_down(self) -> bool:
        """Whether a fault now would bring the search for a poisonous row a step closer."""
        if not self._trials:
            return False
        trial = self._trials[0]
        return len(trial) > 1 and any(group.requests for group in trial)

    @property
    def has_free_places(self) -> bool:
        """Whether any engine would be sent another sample, if there were one."""
        engine = self._pick()
        return engine is not None and self._loads[engine].fullness < FULL

    @property
    def idleness(self) -> float:
        """The share of the healthy engines' places that is empty."""
        loads = [load for load in self._loads.values() if load.healthy]
        if not loads:
            return 0.0
        empty = sum(max(load.places - len(load.generating), 0) for load in loads)
        return empty / sum(load.places for load in loads)

    def places(self, engine: int) -> int:
        """How many samples the engine could run now."""
        return self._loads[engine].places

    def set_places(self, engine: int, places: int, finished: int = 0) -> None:
        """`finished` is the number of slots that were freed since the engine's last report."""
        load = self._loads[engine]
        load.places = places
        load.backlog = min(max(finished, BACKLOG_FADE * load.backlog), MAX_BACKLOG_SHARE * places)
        self._rank(engine)

    def quota(self, engine: int) -> float | None:
        """How many more new samples a slow engine may have. None for one that is not slow."""
        return self._loads[engine].quota

    def set_quota(self, engine: int, quota: float | None) -> None:
        if quota != self._loads[engine].quota:
            self._loads[engine].quota = quota
            self._rank(engine)

    def set_capacity(self, engine: int, capacity: int) -> None:
        """With 0, the engine gets no new samples."""
        if capacity != self._loads[engine].capacity:
            self._loads[engine].capacity = capacity
            self._rank(engine)

    def generating(self, engine: int) -> int:
        """How many of its samples have a slot, or wait for one."""
        return len(self._loads[engine].generating)

    def scoring(self, engine: int) -> int:
        """How many of its samples wait for a reward or an environment."""
        return len(self._loads[engine].scoring)

    def fill(self, next_group: Callable[[], OpenGroup | None]) -> None:
        """Start samples until every engine is full, asking for another group only when no sample is waiting."""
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

    def moved(self, request: int, *, in_slot: bool) -> None:
        """The sample has left its engine slot, or wants one again for its next turn."""
        if sample := self._sent.get(request):
            load = self._loads[sample.engine]
            left = load.scoring if in_slot else load.generating
            joined = load.generating if in_slot else load.scoring
            left.discard(request)
            joined.add(request)
            self._rank(sample.engine)

    def scored(self, result: Scored) -> OpenGroup | None:
        """Adds the result to its group and returns that, or None if the request has been given up."""
        sample = self._release(result.request)
        if not sample:
            return None
        group = sample.group
        group.results[sample.index] = result
        if group.complete:
            self._suspects.pop(group, None)
        return group

    def group_of(self, request: int) -> OpenGroup | None:
        """None if the request has been given up."""
        sample = self._sent.get(request)
        return sample.group if sample else None

    def retry(self, request: int, *, fault: bool) -> OpenGroup | None:
        """Run the sample again. Returns its group if that has had too many faults."""
        sample = self._release(request)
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
        """Asks the worker to hand back these groups' samples. It can be asked again."""
        for request in sorted(self._loads[engine].generating):
            if chosen(self._sent[request].group):
                self._emit(Send(engine, Recall(request)))

    def recalled(self, request: int, begun: bytes) -> None:
        """The worker has handed the sample back. It is the next to start, from the tokens that it has."""
        if sample := self._release(request):
            sample.begun = begun
            self._waiting.appendleft(sample)

    def relay(self, engine: int, chosen: Callable[[OpenGroup], bool]) -> None:
        """Shares these groups' further turns among the healthy engines. It is said anew each time, as hosts fail."""
        load = self._loads[engine]
        # Relayed samples stay so after their engine has recovered, so their hosts are watched until it is empty.
        if load.quota is not None:
            load.relays = True
        elif not load.generating and not load.scoring:
            load.relays = False
        if not load.relays:
            return
        healthy = [index for index, other in self._loads.items() if other.healthy and index != engine]
        hosts = {}
        for request in sorted(load.generating | load.scoring):
            sample = self._sent[request]
            if sample.host is not None or chosen(sample.group):
                if sample.host not in healthy:
                    sample.host = healthy[request % len(healthy)] if healthy else None
                hosts[request] = sample.host
        if hosts:
            self._emit(Relay(engine, hosts))

    def evacuate(self, engine: int, *, fault: bool) -> list[OpenGroup]:
        """Move every sample off an engine. Returns the groups that have had too many faults."""
        load = self._loads[engine]
        # Newest first, since each goes to the front of those waiting.
        requests = sorted(load.generating | load.scoring, reverse=True)
        for request in requests:
            self._emit(Send(engine, Abort(request)))
        # A sample that had left its slot cannot have caused the fault, but a whole group must stay together.
        blamed = set(load.generating)
        if self._whole_groups:
            blamed = {sibling for request in blamed for sibling in self._sent[request].group.requests}
        failed: list[OpenGroup] = []
        for request in requests:
            group = self.retry(request, fault=fault and request in blamed)
            if group and group not in failed:
                failed.append(group)
        return failed

    def cancel(self, group: OpenGroup) -> None:
        """Gives up the group. Those of its samples that are waiting are dropped when their turn comes."""
        group.cancelled = True
        self._suspects.pop(group, None)
        for request in list(group.requests):
            self._emit(Send(self._sent[request].engine, Abort(request)))
            self._release(request)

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
        """A fault counts against the sample, or halves its trial. The first sample to tell of it does the halving."""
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

    def _most_at_once(self, load: _EngineLoad) -> float:
        """How many samples of one group the engine is sent before the lightest is picked again."""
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
            self._last_request += 1
            request = self._last_request
            sample.engine = engine
            sample.host = None
            self._sent[request] = sample
            generate.seeds[request] = group.seeds[sample.index]
            if sample.begun:
                generate.begun[request] = sample.begun
        group.requests.update(generate.seeds)
        load.generating.update(generate.seeds)
        if load.quota:
            load.quota = max(load.quota - len(samples), 0)
        self._rank(engine)
        self._emit(Send(engine, generate))

    def _release(self, request: int) -> _DispatchedSample | None:
        """Ends the request. Returns its sample, or None if it had ended already."""
        if sample := self._sent.pop(request, None):
            sample.group.requests.remove(request)
            load = self._loads[sample.engine]
            load.scoring.discard(request)
            if request in load.generating:
                load.generating.remove(request)
                self._rank(sample.engine)
        return sample

    def _rank(self, engine: int) -> None:
        mostly_outdated = len(self._lightest) > 4 * len(self._loads) + 64
        if mostly_outdated:  # a sorted list is a heap
            self._lightest = sorted((load.fullness, index) for index, load in self._loads.items() if load.takes_samples)
        elif self._loads[engine].takes_samples:
            heapq.heappush(self._lightest, (self._loads[engine].fullness, engine))

    def _pick(self) -> int | None:
        """The lightest engine that takes samples."""
        while self._lightest:
            fullness, engine = self._lightest[0]
            load = self._loads[engine]
            if load.takes_samples and load.fullness == fullness:
                return engine
            heapq.heappop(self._lightest)
        return None

    def _pick_other_than(self, avoided: int) -> int | None:
        """The lightest healthy engine. `avoided`, or a slow engine, is taken only if there is no other."""
        others = [(load.fullness, index) for index, load in self._loads.items() if load.healthy and index != avoided]
        return min(others)[1] if others else self._pick()
