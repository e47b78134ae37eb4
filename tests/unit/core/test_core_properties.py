"""Random runs with random faults never hang, lose, repeat, exceed the staleness bound, or favour fast groups."""

import bisect
import itertools
import math
import random
from collections import Counter

import pytest

from rollout_service import ResubmissionBudgetExceeded, RolloutError, WeightsRefused
from rollout_service.core import changes, ledger
from rollout_service.core.messages import Scored
from rollout_service.protocol import Evaluate, Pause, Resume, SetWeights
from tests.support.world import Rows, World, config_of


def random_world(seed, starts=(0,), sizes=(1, 7, 40), max_failures_in_a_row=64, **settings):
    pick = random.Random(seed)
    config = config_of(
        groups=pick.choice([1, 2, 5]),
        group_size=pick.choice([1, 2, 4]),
        max_staleness=pick.choice([0, 1, 2, 4, None]),
        max_queued=pick.choice([None, None, 1, 6]),
        engine={"replicas": pick.choice([1, 3]), "max_restarts": 1000},
        budget={
            "max_resubmissions": pick.choice([None, None, None, 0, 6]),
            "on_exhausted": pick.choice(["raise", "fill"]),
            "max_failures_in_a_row": max_failures_in_a_row,
        },
        evaluations=[{"path": "held.txt", "every": pick.choice([None, 3])}],
        epochs=pick.choice([None, 1, 3]),
        start_step=pick.choice([0, 500]),
        shuffle=True,
        **settings,
    )
    size = pick.choice(sizes)
    trouble = pick.choice([0, 0, 0.02])
    pass_rate = pick.choice([0, 0.2, 0.5, 0.5])

    def reward(row, index):
        if pick.random() < trouble:
            return pick.choice(["error", "fault", "crash"])
        return float(pick.random() < pass_rate)

    rows = Rows(size, unusable=[3], starts=starts)
    return World(config, rows, reward, lambda *_: pick.lognormvariate(-1, 1.2), pick.choice([1, 8, 64]), seed), pick


def disturb(world, pick):
    world.wait(pick.uniform(0, 2))
    match pick.randrange(12):
        case 0:
            world.start()
        case 1:
            world.crash_engine(pick.randrange(len(world.loaded_weights)))
        case 2:
            world.call(Pause)
            world.wait(2 * world.config.budget.stall_seconds if pick.random() < 0.05 else 1)
            world.call(Resume)
        case 3 if not world.failure:
            version = world.journal.weights.version
            world.call(Evaluate)
            assert world.run.snapshot().status.evaluations[-1].version == version


def train(world, pick, disturb=disturb):
    """Returns the tickets that the trainer ends up having trained on, by step."""
    trained = {}
    step = world.config.start_step
    bound = world.config.batch.max_staleness
    for _ in range(25):
        disturb(world, pick)
        world.batch(step)
        groups = list(world.journal.batches[step].groups)
        trained[step] = [world.journal.queued[group][0] for group in groups]
        assert all(step - world.oldest[group] <= (math.inf if bound is None else bound) for group in groups)
        disturb(world, pick)
        assert world.journal.batches[step].groups == groups
        step += 1
        if pick.random() < 0.1:
            step = pick.randint(world.config.start_step, step)
            world.update(step, rewind=True)
            trained = {earlier: tickets for earlier, tickets in trained.items() if earlier < step}
        elif bound != 0 and pick.random() < 0.3 and step - world.journal.weights.version <= (bound or 9):
            world.ack(step - 1)
        else:
            world.refuses = lambda engine, weights, step=step: weights.version == step
            if pick.random() < 0.1:
                with pytest.raises(WeightsRefused):
                    world.update(step)
            world.refuses = lambda *_: False
            world.update(step)
        world.trained = trained


@pytest.mark.parametrize("seed", range(200))
def test_random_runs_keep_the_promises(seed):
    check_the_promises(*random_world(seed))


@pytest.mark.parametrize("seed", range(40, 80))
def test_random_runs_that_are_steered_keep_the_promises(seed):
    weights = [None, None] if seed % 2 else [1, 0]
    prompts = [{"path": f"{name}.txt", "weight": weight} for name, weight in zip("ab", weights, strict=True)]
    world, pick = random_world(seed, starts=(0, 2), sizes=(5, 40), prompts=prompts)
    limits = {"a": [(0, None)], "b": [(0, None)]}  # each with the first group that has it

    def steer_and_disturb(world, pick):
        name = pick.choice("ab")
        match pick.randrange(6):
            case 0:
                call = f"rows {next(world.calls)}"
                added = world.add_rows(pick.choice([1, 3, 30]), name, call)
                rows = len(world.rows)
                disturb(world, pick)
                assert (world.add_rows(added.rows, name, call), len(world.rows)) == (added, rows)
            case 1 if not seed % 2:
                world.steer(weights={"a": 0, "b": 0} | {pick.choice("ab"): pick.random(), name: 1})
            case 2:
                limits[name].append((world.journal.issued, pick.randint(1, 99)))
                world.steer(max_new_tokens={name: limits[name][-1][1]})
        disturb(world, pick)

    check_the_promises(world, pick, steer_and_disturb)
    for _, message in world.generated:
        in_force = [tokens for first, tokens in limits[set_of(world, message.row)] if first <= message.group_id]
        assert message.max_new_tokens == (None if message.evaluation else in_force[-1])


@pytest.mark.parametrize("seed", range(200, 260))
def test_random_runs_with_episode_errors_keep_the_promises_and_no_error_pays(seed):
    world, pick = random_world(seed, max_failures_in_a_row=[4, 64][seed % 2])
    usual, share = world.reward, pick.choice([0.1, 0.5, 1])

    def reward(row, index):
        if pick.random() < share:
            return pick.choice(["broken", "broken", "hang"])
        return value - 0.5 * index if isinstance(value := usual(row, index), float) else value

    reported = {}  # by attempt
    report, carry_out = world.report, world.carry_out

    def remember(engine, *samples):
        reported.update({each.attempt: (each.reward, each.error) for each in samples if isinstance(each, Scored)})
        report(engine, *samples)

    def check(command):
        carry_out(command)
        if isinstance(command, ledger.Accepted | ledger.Dropped) and command.summary.rewards:
            group = world.assembled[-1]
            given, errors = zip(*(reported[attempt] for attempt in group.attempts), strict=True)
            expected = [min(0, *given) if error else each for each, error in zip(given, errors, strict=True)]
            stored = [group.revisions[r].reward if r in group.revisions else reported[r][0] for r in group.attempts]
            assert command.summary.rewards == stored == expected
            assert command.summary.errors == Counter(error.cause for error in errors if error)
            assert command.summary.errors.get("reward_timeout", 0) < len(given)

    world.reward, world.report, world.carry_out = reward, remember, check
    check_the_promises(world, pick)


def set_of(world, row):
    addition = changes.addition_of(row, world.journal.steering.additions)
    return addition.set_name if addition else world.config.prompts[bisect.bisect(world.rows.starts, row) - 1].label


def check_the_promises(world, pick, disturb=disturb):
    world.trained = {}
    try:
        train(world, pick, disturb)
    except StopIteration:
        assert world.config.epochs
        assert not world.journal.open
        assert not world.journal.reissue
    except ResubmissionBudgetExceeded:
        assert not world.running
    except RolloutError as error:
        if "could be scored" not in str(error) and "set aside" not in str(error):
            raise

    assert world.journal == world.ledger
    check_every_ticket_has_one_fate(world)
    check_surplus_was_never_overtaken(world)
    assert all(len(samples) == 1 for samples in world.seeds.values())


def check_every_ticket_has_one_fate(world):
    tickets = {entry.group_id: entry.ticket for entry in world.entries if isinstance(entry, ledger.Issued)}
    journal = world.journal
    fates = Counter(tickets[entry.group_id] for entry in world.entries if isinstance(entry, ledger.Dropped))
    fates.update(ticket for step, batch in world.trained.items() if step < journal.next_step for ticket in batch)
    fates.update([*journal.open.values(), *journal.reissue, *(ticket for ticket, _ in journal.queued.values())])
    assert fates == Counter(set(tickets.values()))
    if not world.warnings:  # no row was set aside
        check_no_turn_was_passed_over(world)


def check_no_turn_was_passed_over(world):
    """Each source has drawn every row of its whole epochs, once, and no row before it was added."""
    weighted = world.config.prompts[0].weight is not None
    joined = dict.fromkeys(range(world.rows.size), 0)
    joined |= {row: each.epoch for each in world.journal.steering.additions for row in each.rows}
    for source, prompts in enumerate(world.config.prompts if weighted else world.config.prompts[:1]):
        rows = [row for row in joined if not weighted or set_of(world, row) == prompts.label]
        issued = (each for each in world.entries if isinstance(each, ledger.Issued) and each.cursor)
        drawn = [world.rows.visit_of(each.ticket) for each in issued if each.source == source]
        assert len(set(drawn)) == len(drawn)
        assert all(row in rows and epoch >= joined[row] for epoch, row in drawn)
        whole = []
        for epoch in itertools.count():
            turns = [(epoch, row) for row in rows if joined[row] <= epoch]
            if len(whole) + len(turns) > world.journal.cursor_of(source):
                break
            whole += turns
        assert set(drawn) >= {(epoch, row) for epoch, row in whole if row not in world.rows.unusable}


def check_surplus_was_never_overtaken(world):
    newest_placed = -1
    for entry in world.entries:
        if isinstance(entry, ledger.Placed):
            newest_placed = max(newest_placed, entry.group_id)
        if isinstance(entry, ledger.Discarded):
            assert entry.group_id > newest_placed


@pytest.mark.parametrize("seed", range(30))
def test_whether_the_budget_trips_does_not_depend_on_timing(seed):
    def outcome(timing):
        kept = random.Random(seed).choices([True, False], [1, 2], k=1000)
        config = config_of(groups=4, max_staleness=None, budget={"max_resubmissions": 13})
        world = World(
            config, 1000, lambda row, index: float(kept[row] and index), capacity=64, seed=timing, last_step=9
        )
        try:
            for step in range(10):
                world.batch(step)
                world.ack(step)
        except ResubmissionBudgetExceeded as error:
            return str(error).split(":")[0]
        return None

    assert outcome(1) == outcome(2) == outcome(3)


def test_a_tensor_update_reaches_every_engine():
    world = World(config_of(engine={"replicas": 3}))
    world.batch(0)
    world.wait(2)
    world.call(SetWeights, version=1)
    world.wait(1)
    assert [(weights.version, weights.origin) for weights in world.loaded_weights] == [(1, "tensors")] * 3
