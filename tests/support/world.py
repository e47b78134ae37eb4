"""Plays the workers, the journal and the clock around the core, in virtual time."""

import heapq
import itertools
import math
import random

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.core import changes, commands, events, ledger
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    EpisodeError,
    Faulted,
    Generated,
    Recall,
    Recalled,
    RowFailed,
    Scored,
    Weights,
)
from rollout_service.core.run import Run
from rollout_service.protocol import Acknowledge, AddRows, SetWeights, Steer

UNSCORED = {
    "broken": {"error": EpisodeError("exception", "the agent raised KeyError", "line 7"), "missing": {"math": 1.0}},
    "hang": {
        "error": EpisodeError("reward_timeout", "math did not return"),
        "missing": {"math": 1.0},
        "unanswered": {"math": "math did not return"},
    },
}


class Rows:
    """A prompt set of `size` rows, which have no text."""

    may_show_images = False

    def __init__(self, size, unusable=(), starts=(0,)):
        self.size = size
        self.unusable = set(unusable)
        self.starts = starts
        self.added = {}  # the ledger's own counts

    def __len__(self):
        return self.size + sum(self.added.values())

    def visit_of(self, ticket):
        return changes.visit_of(ticket, self.size)

    def name(self, row):
        return f"rows:{row}"

    def stored_bytes(self, row):
        return 0

    def length(self, row):
        return None if row in self.unusable else 5


def config_of(groups=2, group_size=2, max_staleness=1, max_queued=None, **settings):
    """A small config that names no real model or file."""
    batch = {"groups": groups, "group_size": group_size, "max_staleness": max_staleness, "max_queued": max_queued}
    base = {"model": "m", "prompts": ["p.txt"], "rewards": ["math"], "filters": ["nonzero_std"], "shuffle": False}
    return Config.model_validate(base | {"batch": batch} | settings)


def mixed(row, index):
    """Rewards that differ within every group, so that the filter keeps it."""
    return float(index % 2)


class World:
    """`reward(row, index)` gives a number, or "error", "refused", "fault" or "crash". `seconds` gives the time.

    With "broken" the episode has an error, and with "hang" its reward does not return. Both are scored as missing.
    """

    held_out = Rows(3)  # the rows of each evaluation

    def __init__(
        self, config, rows=1000, reward=mixed, seconds=None, capacity=16, seed=0, *, memory=None, last_step=math.inf
    ):
        self.config = config
        self.random = random.Random(seed)
        self.rows = Rows(rows) if isinstance(rows, int) else rows
        self.reward = reward
        self.capacity = capacity
        self.memory = memory
        self.last_step = last_step
        self.seconds = seconds or (lambda row, index: self.random.uniform(0.1, 1))
        self.now = 0.0
        self.tie_breaker = itertools.count()
        self.calls = itertools.count()
        self.journal = ledger.Ledger.starting_at(config.start_step)
        self.loaded_weights = [Weights(config.start_step)] * config.engine.count
        self.entries = []  # every ledger entry so far
        self.replies = {}
        self.assembled = []  # every `Assemble` so far
        self.warnings = []
        self.seeds = {}  # the group and index that each training seed was used for
        self.generated = []  # the engine and the `Generate` of each attempt
        self.oldest = {}  # the oldest version in each group's samples
        self.refuses = lambda engine, weights: False
        self.start()

    def start(self):
        """Also a crash: all that is left is what the journal has."""
        self.agenda = []  # a heap of actions, by their time
        self.running = {}  # the engine, by attempt
        self.indices = {}  # for each group, its samples' indices by seed
        self.sessions = [0] * len(self.loaded_weights)  # each engine's crashes, to tell which actions are outdated
        stored = wire.decode(wire.encode(self.journal), ledger.Ledger)
        held_out = {entry.label: self.held_out for entry in self.config.evaluations}
        self.ledger = stored  # the core's own, which `journal` must equal
        self.rows.added = stored.steering.added
        self.run = Run(
            config=self.config, rows=self.rows, held_out=held_out, ledger=stored, now=self.now, last_step=self.last_step
        )
        self.later(0, self.tick)
        self.drain()

    @property
    def failure(self):
        return self.run._control.failure

    def handle(self, event):
        self.run.handle(event, self.now)

    def report(self, engine, *samples):
        self.handle(events.EngineReported(engine, samples))

    def later(self, seconds, action, engine=None):
        """An action that belongs to an engine is dropped if that crashes first."""
        session = None if engine is None else self.sessions[engine]
        heapq.heappush(self.agenda, (self.now + seconds, next(self.tie_breaker), action, engine, session))

    def tick(self):
        self.handle(events.Tick())
        self.later(0.5, self.tick)

    def step(self):
        """Moves the clock to the next action, and takes it."""
        self.now, _, action, engine, session = heapq.heappop(self.agenda)
        if engine is None or session == self.sessions[engine]:
            action()
            self.drain()

    def until(self, done, seconds=3000):
        deadline = self.now + seconds
        while not done():
            assert self.now < deadline, f"hung: {self.run.snapshot()}"
            self.step()

    def wait(self, seconds):
        deadline = self.now + seconds
        self.until(lambda: self.now >= deadline, seconds + 1)

    def batch(self, step):
        """The rows of a batch. Raises what the trainer would get."""
        self.until(lambda: self.journal.filling > step or self.failure or self.run.snapshot().activity == "finished")
        if self.journal.filling <= step:
            raise self.failure or StopIteration
        return [row for _, row in self.turns(step)]

    def turns(self, step):
        """The epoch and the row of each group of a full batch."""
        return [self.rows.visit_of(self.journal.queued[group][0]) for group in self.journal.batches[step].groups]

    def call(self, kind, wait=True, contents=None, **fields):
        """A trainer's call. Returns its result, or without `wait`, its id."""
        call = kind(id=str(next(self.calls)), **fields)
        self.handle(events.Called(call, events.WeightsIdentity(call.id, **contents or {})))
        self.drain()
        if wait:
            self.until(lambda: call.id in self.replies)
            if isinstance(self.replies[call.id], Exception):
                raise self.replies[call.id]
            return self.replies[call.id]
        return call.id

    def steer(self, unusable=None, **fields):
        return self.change(Steer(id=str(next(self.calls)), **fields), unusable=unusable)

    def add_rows(self, rows, name=None, id=None):
        call = AddRows(id=id or str(next(self.calls)), upload="", name=name)
        return self.change(call, block=changes.Block(offset=0, size=0, checksum=0, rows=rows))

    def change(self, call, **found):
        self.handle(events.SteerRequested(call, **found))
        self.drain()
        if isinstance(reply := self.replies.pop(call.id), Exception):
            raise reply
        return reply

    def update(self, version, **fields):
        return self.call(SetWeights, version=version, path=f"v{version}", **fields)

    def ack(self, step):
        self.call(Acknowledge, step=step)

    def crash_engine(self, engine, cause="crashed"):
        self.sessions[engine] += 1
        self.loaded_weights[engine] = Weights(self.config.start_step)
        self.running = {attempt: at for attempt, at in self.running.items() if at != engine}
        self.handle(events.EngineDown(engine=engine, cause=cause))

    def drain(self):
        """Carries out the core's commands, and checks the ledger's invariant."""
        for command in self.run.take_commands(self.now):
            self.carry_out(command)
        balance = self.journal.balance()
        assert balance.pop("issued") == sum(balance.values())

    def carry_out(self, command):
        engine = getattr(command, "engine", None)
        match command:
            case commands.Send(_, Abort(attempt)):
                self.running.pop(attempt, None)
            case commands.Send(_, Recall(attempt)):
                if self.running.pop(attempt, None) is not None:
                    self.later(0.1, lambda: self.report(engine, Recalled(attempt, b"")), engine)
            case commands.Send(_, message):
                for attempt, seed in message.seeds.items():
                    self.generate(engine, message, attempt, seed)
            case commands.Connect():
                info = EngineInfo(self.capacity, self.loaded_weights[engine], memory=self.memory)
                self.later(self.random.uniform(0, 1), lambda: self.handle(events.EngineConnected(engine, info)), engine)
            case commands.Load(_, weights):
                self.later(self.random.uniform(0, 0.5), lambda: self.load(engine, weights), engine)
            case commands.BeginTransfer(engines, weights):
                for member in engines:
                    self.later(0.2, lambda member=member: self.load(member, weights), member)
            case commands.SetPause():
                self.later(0.1, lambda: self.handle(events.EngineAnswered(engine, self.loaded_weights[engine])), engine)
            case commands.Reply(call, result):
                self.replies[call] = result
            case commands.Assemble():
                self.assembled.append(command)
            case commands.Warn(text):
                self.warnings.append(text)
            case ledger.Entry():
                self.entries.append(command)
                self.journal.apply(wire.decode(wire.encode(command), ledger.AnyEntry))

    def load(self, engine, weights):
        if self.refuses(engine, weights):
            self.loaded_weights[engine] = None
            self.handle(events.EngineAnswered(engine, None, "bad weights"))
        else:
            self.loaded_weights[engine] = weights
            self.handle(events.EngineAnswered(engine, weights))

    def generate(self, engine, message, attempt, seed):
        """Plays one sample: it waits for its weights, takes its time, and ends as `reward` says."""
        indices = self.indices.setdefault((message.evaluation, message.group_id, message.row), {})
        index = indices.setdefault(seed, len(indices))
        if not message.evaluation:
            self.seeds.setdefault(seed, set()).add((message.group_id, index))
        self.running[attempt] = engine
        self.generated.append((engine, message))

        def begin():
            loaded_weights = self.loaded_weights[engine]
            if attempt not in self.running:
                return
            if (
                loaded_weights
                and loaded_weights.lineage == message.lineage
                and loaded_weights.version >= message.least_version
            ):
                self.later(self.seconds(message.row, index), lambda: finish(loaded_weights.version), engine)
            else:
                self.later(0.1, begin, engine)

        def finish(version):
            if self.running.pop(attempt, None) is None:
                return
            reward = self.reward(message.row, index)
            if reward == "crash":
                self.crash_engine(engine)
            elif reward == "fault":
                self.report(engine, Faulted(attempt, "answered 500"))
            elif reward == "refused":
                self.report(engine, RowFailed(attempt, "refused", "out of memory"))
            elif reward == "error":
                self.report(engine, Generated(attempt, 3), RowFailed(attempt, "reward", "raised KeyError"))
            else:
                self.oldest[message.group_id] = min(self.oldest.get(message.group_id, version), version)
                finish_reason = "length" if reward == "truncated" else "stop"
                unscored = UNSCORED.get(reward, {})
                reward = 0.0 if reward == "truncated" or unscored else reward
                scored = Scored(
                    attempt=attempt,
                    reward=reward,
                    scores={"math": reward},
                    finish_reason=finish_reason,
                    tokens=3,
                    loss_tokens=3,
                    oldest_version=version,
                    excerpt="the end",
                    sampled_tokens=3,
                    **unscored,
                )
                self.report(engine, Generated(attempt, 3), scored)

        begin()
