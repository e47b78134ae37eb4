"""The whole scheduling policy against simulated engines, in virtual time: the core, and each worker's part of it."""

import math
from dataclasses import dataclass

from rollout_service.core import commands
from rollout_service.core.messages import (
    Abort,
    Gauges,
    Generate,
    Generated,
    Recall,
    Recalled,
    Resumed,
    Scored,
)
from rollout_service.engines.progress import Progress
from rollout_service.worker.scheduler import Scheduler
from tests.support.simulated_engine import Call, SimulatedEngine
from tests.support.workloads import PROMPT_TOKENS, WARM_UP_BATCHES, Script
from tests.support.world import World, config_of

TICK = 0.005


@dataclass(eq=False)
class Sample:
    attempt: int
    message: Generate
    script: Script
    home: "Worker"  # which reports on it
    host: "Worker"  # which is to make its next turn
    made: int = 0  # of the present turn
    turn: int = 0
    call: Call | None = None
    running_on: "Worker | None" = None

    @property
    def due(self):
        return self.message.group_id, self.attempt


class Worker:
    """Joins the real `Scheduler` and `Progress` to a simulated engine, as a worker does to a real one."""

    def __init__(self, world, index):
        self.world = world
        self.index = index
        workload = world.workload
        self.engine = SimulatedEngine(workload.hardware)
        self.scheduler = Scheduler(world.capacity, world.memory, workload.max_new_tokens)
        self.progress = Progress(min(workload.stall_seconds / 4, 120))
        self.clock = self.read_at = self.reported_at = 0.0
        self.own = {}
        self.asking = {}
        self.events = []
        self.doubted = []

    def tick(self):
        self.engine.advance(self.world.now)
        if not self.engine.paused:
            self.clock += TICK
        if self.progress and self.clock - self.read_at >= self.scheduler.seconds_between_readings():
            self.read_at = self.clock
            reading = self.engine.reading()
            self.progress.read(reading, self.clock)
            self.scheduler.read(reading, self.progress.speed, self.clock)
            self.doubted += self.progress.in_doubt(self.clock)
        for due in self.scheduler.start(self.clock):
            self.generate(self.asking.pop(due))
        if self.world.now - self.reported_at >= self.world.run.report_seconds(self.index):
            progressed = self.progress.made_tokens_at > self.clock - 1
            gauges = Gauges(room=self.scheduler.room(self.clock), speed=self.progress.speed, progressed=progressed)
            events = [*self.events, gauges]
            self.events = []
            self.reported_at = self.world.now
            self.world.report(self.index, *events)

    def begin(self, message):
        for attempt, seed in message.seeds.items():
            script = self.world.workload.script(message.row, seed)
            self.world.scripts.setdefault(message.group_id, {})[seed] = script
            self.own[attempt] = Sample(
                attempt=attempt,
                message=message,
                script=script,
                home=self,
                host=self,
                made=int(message.begun.get(attempt, 0)),
            )
            self.ask(self.own[attempt])

    def context_of(self, sample):
        earlier = sum(sample.script.turns[: sample.turn]) + sample.turn * self.world.workload.tool_tokens
        return PROMPT_TOKENS + earlier + sample.made

    def ask(self, sample):
        self.asking[sample.due] = sample
        sample.running_on = self
        self.scheduler.ask(sample.due, self.context_of(sample), self.clock)

    def generate(self, sample):
        def done(call):
            self.progress.ended(sample.attempt, call.made, self.clock)
            self.scheduler.turn_ended(sample.due, call.made, self.clock)
            sample.made += call.made
            sample.call = None
            if call.made == call.length and sample.attempt in sample.home.own:
                sample.home.turn_ended(sample)

        length = sample.script.turns[sample.turn] - sample.made
        limit = self.world.workload.max_new_tokens - sample.made
        key = sample.message.row, sample.message.seeds[sample.attempt]
        sample.call = Call(
            row=sample.message.row, sample=key, context=self.context_of(sample), length=length, limit=limit, done=done
        )
        self.progress.sent(sample.attempt, limit, 0, self.clock)
        self.engine.submit(sample.call)

    def turn_ended(self, sample):
        script = sample.script
        self.events.append(Generated(sample.attempt))
        sample.turn += 1
        sample.made = 0
        if sample.running_on is not self:
            sample.running_on.scheduler.leave(sample.due, finished=False)
        if sample.turn < len(script.turns):
            self.world.later(script.tool_seconds[sample.turn - 1], lambda: self.resume(sample))
            return
        self.scheduler.leave(sample.due, finished=True)
        del self.own[sample.attempt]
        tokens = self.context_of(sample) - PROMPT_TOKENS
        version = sample.message.least_version
        scored = Scored(
            attempt=sample.attempt,
            reward=float(script.right),
            scores={},
            finish_reason="stop",
            tokens=tokens,
            loss_tokens=tokens,
            oldest_version=version,
            excerpt="",
        )
        self.events.append(scored)

    def resume(self, sample):
        if sample.attempt in self.own:
            self.events.append(Resumed(sample.attempt))
            sample.host.ask(sample)

    def interrupt(self, sample):
        """Returns whether it was in the middle of a turn."""
        worker = sample.running_on
        in_turn = bool(sample.call) or sample.due in sample.running_on.asking
        if sample.call:
            worker.engine.abort(sample.call)
        worker.asking.pop(sample.due, None)
        worker.scheduler.leave(sample.due, finished=False)
        return in_turn


class FleetWorld(World):
    """`memory=False` hides the engines' memory from the service."""

    def __init__(self, workload, memory=True, last_step=math.inf, **settings):
        self.workload = workload
        self.scripts = {}
        slots = min(workload.hardware.slots, 512)
        if workload.turn_tokens:
            settings["environment"] = {"function": "tool.py:Tool"}
        config = config_of(
            workload.groups,
            workload.group_size,
            workload.max_staleness,
            engine={"replicas": workload.engines},
            sampling={"max_new_tokens": workload.max_new_tokens},
            budget={"stall_seconds": workload.stall_seconds},
            **settings,
        )
        memory = workload.hardware.memory if memory else None
        super().__init__(config, 10**6, capacity=slots + slots // 16, memory=memory, last_step=last_step)
        self.workers = [Worker(self, index) for index in range(workload.engines)]
        self.later(0, self.pump)

    def pump(self):
        for worker in self.workers:
            worker.tick()
        self.later(TICK, self.pump)

    def carry_out(self, command):
        match command:
            case commands.Send(engine, Generate() as message):
                self.workers[engine].begin(message)
            case commands.Send(engine, Abort(attempt) | Recall(attempt) as message):
                worker = self.workers[engine]
                if sample := worker.own.pop(attempt, None):
                    worker.interrupt(sample)
                    if isinstance(message, Recall):
                        worker.events.append(Recalled(attempt, b"%d" % sample.made))
            case commands.Relay(engine, hosts):
                home = self.workers[engine]
                for sample in filter(None, map(home.own.get, hosts)):
                    host = home if hosts[sample.attempt] is None else self.workers[hosts[sample.attempt]]
                    if host is not sample.host:
                        sample.host = host
                        if home.interrupt(sample):
                            host.ask(sample)
            case commands.Load(engine, weights):
                self.workers[engine].engine.pause()
                self.later(self.workload.load_seconds, lambda: self.load(engine, weights))
            case _:
                super().carry_out(command)

    def load(self, engine, weights):
        self.workers[engine].engine.paused = False
        super().load(engine, weights)

    def total(self, counter):
        return sum(getattr(worker.engine, counter) for worker in self.workers)

    def train(self, batches):
        """Returns the figures of `make bench-fleet`."""
        delivered = []
        marks = []
        for step in range(batches):
            self.batch(step)
            if step >= WARM_UP_BATCHES:
                delivered += self.journal.batches[step].groups
            marks.append((self.now, self.total("decoded"), self.total("prefilled")))
            self.wait(self.workload.train_seconds)
            self.update(step + 1)
        seconds, decoded, prefilled = (
            last - first for first, last in zip(marks[WARM_UP_BATCHES - 1], marks[-1], strict=True)
        )
        groups = [list(self.scripts[group].values()) for group in sorted(self.scripts)]
        kept = [list(self.scripts[group].values()) for group in delivered]
        return self.workload.figures(groups, kept, seconds) | {"prefilled_per_decoded": round(prefilled / decoded, 2)}
