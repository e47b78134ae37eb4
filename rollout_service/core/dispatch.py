"""Which engine makes which sample, and what happens to a sample when its engine fails.

A group usually stays on one engine, for its prefix cache. When an engine crashes, any of its samples may be the cause,
so one that has seen two faults becomes a suspect. Suspects are tried together, and a trial that meets a fault
is halved. Only faults in a trial of its own count against a group, so a poisonous row fails alone.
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
FAULTS_BEFORE_FAILING = 5


@dataclass(slots=True, eq=False)
class _Attempt:
    work: OpenGroup
    index: int
    faults: int = 0
    engine: int = -1
    trial: list[OpenGroup] | None = None
    begun: bytes = b""  # what it had when it was last moved
    host: int | None = None  # the engine that it is relayed to


@dataclass(slots=True)
class _EngineLoad:
    capacity: int = 0  # its slots, or 0 while the engine takes no new work
    places: int = 1  # samples that it could run now, as its memory allows
    line: float = 0  # samples that wait at the worker, so that a free place need not wait for the assembler
    ration: float | None = None  # for a slow engine, how many more new samples it may have
    relays: bool = False  # whether any of its samples may be relayed
    generating: set[int] = field(default_factory=set)
    scoring: set[int] = field(default_factory=set)

    @property
    def open(self) -> bool:
        return self.capacity > 0 and self.ration != 0

    @property
    def healthy(self) -> bool:
        return self.capacity > 0 and self.ration is None

    @property
    def fullness(self) -> float:
        return len(self.generating) / (self.places + max(self.places // 8, int(self.line), 1))


class Dispatcher:
    def __init__(self, emit: Callable[[Command], None], whole_groups: bool, on_policy: bool) -> None:
        """With `whole_groups`, a group's samples start together and are run again together."""
        self._emit = emit
        self._whole_groups = whole_groups
        self._on_policy = on_policy
        self._loads: defaultdict[int, _EngineLoad] = defaultdict(_EngineLoad)
        self._lightest: list[tuple[float, int]] = []  # a heap, with outdated entries left in
        self._attempts: dict[int, _Attempt] = {}
        self._waiting: deque[_Attempt] = deque()
        self._suspects: dict[OpenGroup, list[_Attempt]] = {}
        self._trials: deque[list[OpenGroup]] = deque()  # the first is running
        self._requests = 0

    @property
    def narrowing_down(self) -> bool:
        """Whether a fault now would bring the search for a poisonous row a step closer."""
        return bool(self._trials) and len(self._trials[0]) > 1 and any(work.requests for work in self._trials[0])

    @property
    def has_free_places(self) -> bool:
        return (engine := self._pick()) is not None and self._loads[engine].fullness < 1

    @property
    def idleness(self) -> float:
        """The share of the healthy engines' places that is empty."""
        loads = [load for load in self._loads.values() if load.healthy]
        empty = sum(max(load.places - len(load.generating), 0) for load in loads)
        return empty / sum(load.places for load in loads) if loads else 0.0

    def set_places(self, engine: int, places: int, finished: int = 0) -> None:
        """The line must last from one report to the next, and this one told of so many `finished` samples."""
        load = self._loads[engine]
        load.places = places
        load.line = min(max(finished, 0.8 * load.line), 2 * places)
        self._rank(engine)

    def places(self, engine: int) -> int:
        return self._loads[engine].places

    def ration(self, engine: int) -> float | None:
        return self._loads[engine].ration

    def set_ration(self, engine: int, ration: float | None) -> None:
        if ration != self._loads[engine].ration:
            self._loads[engine].ration = ration
            self._rank(engine)

    def generating(self, engine: int) -> int:
        return len(self._loads[engine].generating)

    def scoring(self, engine: int) -> int:
        return len(self._loads[engine].scoring)

    def set_capacity(self, engine: int, capacity: int) -> None:
        if capacity != self._loads[engine].capacity:
            self._loads[engine].capacity = capacity
            self._rank(engine)

    def fill(self, next_work: Callable[[], OpenGroup | None]) -> None:
        """Start samples while an engine has room, asking for another group only when none is waiting."""
        self._try_suspects()
        while (engine := self._pick()) is not None and self._loads[engine].fullness < self._limit():
            if self._waiting:
                self._start_waiting(engine)
            elif work := next_work():
                self._waiting += (_Attempt(work, index) for index in range(len(work.seeds)))
            else:
                return

    def moved(self, request: int, in_slot: bool) -> None:
        """The sample has left its engine slot, or wants one again for its next turn."""
        if attempt := self._attempts.get(request):
            load = self._loads[attempt.engine]
            left, joined = (load.scoring, load.generating) if in_slot else (load.generating, load.scoring)
            left.discard(request)
            joined.add(request)
            self._rank(attempt.engine)

    def scored(self, result: Scored) -> OpenGroup | None:
        if not (attempt := self._release(result.request)):
            return None
        attempt.work.results[attempt.index] = result
        if attempt.work.complete:
            self._suspects.pop(attempt.work, None)
        return attempt.work

    def work_of(self, request: int) -> OpenGroup | None:
        return self._attempts[request].work if request in self._attempts else None

    def retry(self, request: int, fault: bool = True) -> OpenGroup | None:
        """Run the sample again. Returns its group if that has had too many faults."""
        if not (attempt := self._release(request)):
            return None
        if fault:
            self._blame(attempt)
        if attempt.faults < FAULTS_BEFORE_TRIAL:
            self._waiting.appendleft(attempt)
        else:
            self._suspects.setdefault(attempt.work, []).append(attempt)
        return attempt.work if attempt.faults >= FAULTS_BEFORE_FAILING else None

    def recall(self, engine: int, chosen: Callable[[OpenGroup], bool]) -> None:
        """Asks the worker to hand back these groups' samples. It can be asked again."""
        for request in sorted(self._loads[engine].generating):
            if chosen(self._attempts[request].work):
                self._emit(Send(engine, Recall(request)))

    def recalled(self, request: int, begun: bytes) -> None:
        if attempt := self._release(request):
            attempt.begun = begun
            self._waiting.appendleft(attempt)

    def relay(self, engine: int, chosen: Callable[[OpenGroup], bool]) -> None:
        """Shares these groups' further turns among the healthy engines. It is said anew each time, as hosts fail."""
        load = self._loads[engine]
        load.relays = load.ration is not None or (load.relays and bool(load.generating or load.scoring))
        if not load.relays:
            return
        healthy = [index for index, other in self._loads.items() if other.healthy and index != engine]
        hosts = {}
        for request in sorted(load.generating | load.scoring):
            attempt = self._attempts[request]
            if attempt.host is not None or chosen(attempt.work):
                if attempt.host not in healthy:
                    attempt.host = healthy[request % len(healthy)] if healthy else None
                hosts[request] = attempt.host
        if hosts:
            self._emit(Relay(engine, hosts))

    def evacuate(self, engine: int, fault: bool) -> list[OpenGroup]:
        """Move every sample off an engine. Returns the groups that have had too many faults."""
        load = self._loads[engine]
        requests = sorted(load.generating | load.scoring, reverse=True)
        for request in requests:
            self._emit(Send(engine, Abort(request)))
        present = set(load.generating)
        if self._whole_groups:
            present = {sibling for request in present for sibling in self._attempts[request].work.requests}
        failed = [self.retry(request, fault and request in present) for request in requests]
        return [work for work in dict.fromkeys(failed) if work]

    def cancel(self, work: OpenGroup) -> None:
        work.cancelled = True
        self._suspects.pop(work, None)
        for request in list(work.requests):
            self._emit(Send(self._attempts[request].engine, Abort(request)))
            self._release(request)

    def _limit(self) -> float:
        """A sample that has lost time already joins even a full worker's line, where it is due before the rest."""
        return 2 if self._waiting and self._waiting[0].engine >= 0 else 1

    def _try_suspects(self) -> None:
        while self._trials and not any(work in self._suspects for work in self._trials[0]):
            self._trials.popleft()
        if self._suspects and not self._trials:
            self._trials.append(list(self._suspects))
        for work in self._trials[0] if self._trials else ():
            attempts = self._suspects.get(work)
            if attempts and (engine := self._pick(avoid=attempts[0].engine)) is not None:
                for attempt in attempts:
                    attempt.trial = self._trials[0]
                self._start(attempts, engine)
                attempts.clear()

    def _blame(self, attempt: _Attempt) -> None:
        if attempt.trial is None or len(attempt.trial) == 1:
            attempt.faults += 1
        elif self._trials and attempt.trial is self._trials[0]:
            trial = self._trials.popleft()
            self._trials.extendleft([trial[len(trial) // 2 :], trial[: len(trial) // 2]])

    def _start_waiting(self, engine: int) -> None:
        first = self._waiting.popleft()
        unwanted = first.engine == engine or (first.engine >= 0 and not self._loads[engine].healthy)
        if unwanted and (other := self._pick(avoid=first.engine)) is not None:
            engine = other
        load = self._loads[engine]
        # On-policy, the whole fleet waits for the longest group, whose samples would slow each other on one engine.
        together = 1 if self._on_policy else min(max(load.capacity // 4, 1), load.ration or math.inf)
        attempts = [first]
        most = math.inf if self._whole_groups else together
        while self._waiting and self._waiting[0].work is first.work and len(attempts) < most:
            attempts.append(self._waiting.popleft())
        if not first.work.cancelled:
            self._start(attempts, engine)

    def _start(self, attempts: list[_Attempt], engine: int) -> None:
        work = attempts[0].work
        load = self._loads[engine]
        order = Generate(work.group_id, work.row, work.evaluation, work.lineage, work.least_version, {})
        for attempt in attempts:
            self._requests += 1
            attempt.engine = engine
            attempt.host = None
            self._attempts[self._requests] = attempt
            order.seeds[self._requests] = work.seeds[attempt.index]
            if attempt.begun:
                order.begun[self._requests] = attempt.begun
        work.requests.update(order.seeds)
        load.generating.update(order.seeds)
        if load.ration:
            load.ration = max(load.ration - len(attempts), 0)
        self._rank(engine)
        self._emit(Send(engine, order))

    def _release(self, request: int) -> _Attempt | None:
        if attempt := self._attempts.pop(request, None):
            attempt.work.requests.remove(request)
            load = self._loads[attempt.engine]
            load.scoring.discard(request)
            if request in load.generating:
                load.generating.remove(request)
                self._rank(attempt.engine)
        return attempt

    def _rank(self, engine: int) -> None:
        if len(self._lightest) > 4 * len(self._loads) + 64:
            self._lightest = sorted((load.fullness, index) for index, load in self._loads.items() if load.open)
        elif self._loads[engine].open:
            heapq.heappush(self._lightest, (self._loads[engine].fullness, engine))

    def _pick(self, avoid: int = -1) -> int | None:
        """The lightest engine. `avoid`, or a slow engine in its place, is taken only if no other serves."""
        if avoid >= 0:
            others = [(load.fullness, i) for i, load in self._loads.items() if load.healthy and i != avoid]
            if others:
                return min(others)[1]
        while self._lightest:
            fullness, engine = self._lightest[0]
            if self._loads[engine].open and self._loads[engine].fullness == fullness:
                return engine
            heapq.heappop(self._lightest)
        return None
