"""Teachers, in virtual time."""

import random
from collections import Counter, defaultdict

import pytest

from rollout_service import EngineFailed, RolloutStalled
from rollout_service.core import commands, events, ledger
from rollout_service.server.timeline import Timeline
from tests.support.world import World, config_of

BIG = {"name": "big", "model": "t"}


class School(World):
    """`answer(server, row)` gives seconds, or what goes wrong. `start_up(server)` gives seconds, or a cause."""

    def __init__(self, *teachers, answer=lambda server, row: 0.3, start_up=lambda server: 1, world=None, **settings):
        self.answer, self.start_up = answer, start_up
        self.taught = Counter()  # answers, by group
        self.at_once = 0
        super().__init__(config_of(teachers=list(teachers or [BIG]), **settings), **world or {})

    def start(self):
        self.scoring = {}  # the groups at each server that is up
        super().start()

    def carry_out(self, command):
        match command:
            case commands.ConnectTeacher(server):
                outcome = self.start_up(server)
                if isinstance(outcome, str):
                    self.later(0.1, lambda: self.handle(events.TeacherDown(server=server, cause=outcome)))
                else:
                    self.later(outcome, lambda: self.connected(server))
            case commands.ScoreTokens(server, group):
                self.score(server, group)
            case ledger.Accepted(group_id):
                assert self.taught[group_id] == len(self.config.teachers)
                super().carry_out(command)
            case _:
                super().carry_out(command)

    def connected(self, server):
        self.scoring[server] = set()
        self.handle(events.TeacherConnected(server))

    def crash_teacher(self, server):
        if self.scoring.pop(server, None) is not None:
            self.handle(events.TeacherDown(server=server, cause="it crashed"))

    def score(self, server, group):
        session = self.scoring[server]
        session.add(group.group_id)
        self.at_once = max(self.at_once, len(session))
        outcome = self.answer(server, group.ticket % len(self.rows))

        def end():
            if self.scoring.get(server) is not session or outcome == "hang":
                return
            if outcome in ("crash", "time out"):
                self.crash_teacher(server)
                return
            session.remove(group.group_id)
            self.taught[group.group_id] += 1
            answer = {"refusal": "too long"} if outcome == "refuse" else {"kl": [0.25] * len(group.attempts)}
            self.handle(events.TokensScored(server=server, group_id=group.group_id, **answer))

        self.later({"time out": 310}.get(outcome, 0.2) if isinstance(outcome, str) else outcome, end)

    def train(self, steps, first=0):
        rows = []
        for step in range(first, first + steps):
            rows += self.batch(step)
            self.update(step + 1)
        return rows


def half_rejected(row, index):
    return float(index % 2 and row % 2)


def test_every_teacher_scores_the_accepted_groups_and_no_others():
    school = School(BIG, {"name": "ref", "urls": ["http://a", "http://b"]}, world={"reward": half_rejected})
    assert all(row % 2 for row in school.train(5))
    rejected = {entry.group_id for entry in school.entries if isinstance(entry, ledger.Dropped)}
    assert rejected
    assert not rejected & school.taught.keys()
    summary = next(entry.summary for entry in school.entries if isinstance(entry, ledger.Accepted))
    assert (summary.scores["big_kl"], summary.scores["ref_kl"]) == ((0.5, 2), (0.5, 2))
    assert summary.stored_bytes == 2 * 2 * 3 * 4  # teachers, samples, tokens, bytes


def test_a_filler_has_its_scores_too():
    school = School(budget={"on_exhausted": "fill", "max_resubmissions": 1}, world={"reward": lambda *_: 0.0})
    assert len(school.train(2)) == 4
    assert school.journal.counts["accepted"].keys() == {"filler"}


def test_a_slow_teacher_holds_back_admission_and_loses_nothing():
    school = School(BIG | {"concurrency": 2}, answer=lambda *_: 400, groups=4)
    school.wait(100)
    [state] = school.run.snapshot().teachers
    assert state.samples == 2 * school.journal.issued <= 2 * 10  # two batches, and a little surplus
    timeline = Timeline()
    timeline.add(school.run.snapshot(), trainer_waits=True)
    assert timeline.sentence().startswith(f"The bottleneck is the teacher big: in the last 20 s about {state.samples} ")
    assert sorted(school.train(4)) == list(range(16))
    assert school.at_once == 2


def test_a_group_that_crashes_the_teacher_fails_alone():
    school = School(answer=lambda _, row: "crash" if row == 2 else 0.3, groups=4)
    assert set(school.train(3)) == set(range(13)) - {2}
    assert school.journal.counts["failed"] == {"teacher": 1}
    assert any("the teacher big keeps going down while it scores it: it crashed" in text for text in school.warnings)


@pytest.mark.parametrize("way", ["crash", "time out"])
def test_many_such_groups_in_a_row_neither_use_up_its_restarts_nor_stall_the_run(way):
    school = School(answer=lambda _, row: way if row < 8 else 0.3, groups=4)
    school.until(lambda: school.journal.filling or school.failure, seconds=10_000)
    assert min(school.batch(0)) == 8


def test_a_refusal_fails_the_group_by_name():
    school = School(answer=lambda _, row: "refuse" if row == 1 else 0.3)
    assert 1 not in school.train(2)
    assert "Failed: group 1, prompt rows:1: the teacher big cannot score it: too long" in school.warnings


def test_a_dead_teacher_ends_the_run_and_its_groups_are_issued_again():
    school = School(engine={"max_restarts": 3})
    delivered = school.train(2)
    school.start_up = lambda _: "no such host"
    school.crash_teacher(0)
    with pytest.raises(EngineFailed, match="The teacher big cannot be used: no such host"):
        school.batch(3)
    school.start_up = lambda _: 1
    school.start()
    delivered += school.train(4, 2)
    assert len(delivered) == len(set(delivered))
    assert set(delivered) >= set(range(len(delivered) - 4))
    assert not school.journal.total("failed")


def test_a_teacher_is_retried_and_given_up_just_as_an_engine_is():
    class Broken(School):
        def carry_out(self, command):
            if isinstance(command, commands.Connect | commands.ConnectTeacher):
                starts[type(command)].append(self.now)
            if isinstance(command, commands.Connect):
                self.later(0.1, lambda: self.handle(events.EngineDown(engine=0, cause="killed")))
            else:
                super().carry_out(command)

    starts = defaultdict(list)
    Broken(start_up=lambda _: "killed").wait(100)
    assert starts[commands.ConnectTeacher] == starts[commands.Connect] == [0, 0.5, 1.5]


def test_an_attached_teacher_may_be_away_for_any_number_of_tries_but_not_for_a_stall():
    school = School({"name": "ref", "urls": ["http://a"]}, engine={"max_restarts": 1}, max_staleness=0)
    school.train(1)
    school.start_up = lambda _: "refused"
    school.crash_teacher(0)
    school.wait(300)
    school.start_up = lambda _: 1
    assert len(school.train(2, 1)) == 4
    assert school.warnings.count("A server of the teacher ref is down: refused") == 1

    school.start_up = lambda _: "refused"
    school.crash_teacher(0)
    with pytest.raises(RolloutStalled, match=r"Awaited: the teacher ref, which is not up \(refused\)"):
        school.batch(3)


def test_one_replica_is_enough():
    school = School(BIG | {"replicas": 2}, start_up=lambda server: "killed" if server else 1)
    school.wait(1000)
    assert len(school.train(3)) == 6
    [state] = school.run.snapshot().teachers
    assert (state.up, state.servers, state.cause) == (1, 2, "killed")


def test_a_silent_teacher_stalls_the_run_by_name():
    with pytest.raises(RolloutStalled, match=r"Awaited: the teacher big, for \d+ samples"):
        School(answer=lambda *_: "hang").batch(0)


def test_a_large_teacher_may_load_for_longer_than_a_stall():
    school = School(start_up=lambda _: 1000)
    school.wait(900)
    snapshot = school.run.snapshot()
    assert (snapshot.activity, snapshot.was_up, snapshot.awaited) == (
        "starting",
        False,
        "the teacher big, which is not up",
    )
    assert len(school.batch(0)) == 2


def test_a_run_without_rewards_is_not_reported_for_its_constant_reward():
    for rewards, kind in ([], None), (["math"], "same_reward"):
        school = School(rewards=rewards, filters=[], groups=8, world={"reward": lambda *_: 0.0})
        school.train(5)
        assert getattr(school.run.snapshot().streak, "kind", None) == kind


@pytest.mark.parametrize("seed", range(20))
def test_no_row_is_lost_or_repeated_under_random_faults(seed):
    draw = random.Random(seed)
    world = {"rows": 60, "seed": seed, "reward": half_rejected}
    teachers = BIG | {"replicas": 2}, {"name": "ref", "model": "m"}
    school = School(*teachers, answer=lambda *_: draw.uniform(0, 2), world=world, epochs=1, max_staleness=seed % 3)
    delivered = {}
    step = 0
    while True:
        school.wait(draw.uniform(0, 2))
        fault = draw.random()
        if fault < 0.2:
            school.crash_teacher(draw.randrange(3))
        elif fault < 0.3:
            school.start()
        elif fault < 0.35 and step:
            step -= 1
            school.update(step, rewind=True)
        try:
            delivered[step] = school.batch(step)
        except StopIteration:
            break
        step += 1
        school.update(step)
    assert sorted(row for number in range(step) for row in delivered[number]) == list(range(1, 60, 2))
