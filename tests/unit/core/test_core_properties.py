"""Random runs with random faults never hang, lose, repeat, exceed the staleness bound, or favour fast groups."""

import math
import random
from collections import Counter

import pytest

from rollout_service import ResubmissionBudgetExceeded, RolloutError, WeightsRefused
from rollout_service.core import ledger
from rollout_service.protocol import Evaluate, Pause, Resume, SetWeights
from tests.support.world import Rows, World, config_of


def random_world(seed):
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
        },
        evaluations=[{"path": "held.txt", "every": pick.choice([None, 3])}],
        epochs=pick.choice([None, 1, 3]),
        start_step=pick.choice([0, 500]),
        shuffle=True,
    )
    size = pick.choice([1, 7, 40])
    trouble = pick.choice([0, 0, 0.02])
    pass_rate = pick.choice([0, 0.2, 0.5, 0.5])

    def reward(row, index):
        if pick.random() < trouble:
            return pick.choice(["error", "fault", "crash"])
        return float(pick.random() < pass_rate)

    rows = Rows(size, unusable=[3])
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


def train(world, pick):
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
    world, pick = random_world(seed)
    world.trained = {}
    try:
        train(world, pick)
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
        size = len(world.rows)
        whole_epochs = range(journal.cursor // size * size)
        assert set(fates) >= {ticket for ticket in whole_epochs if ticket % size not in world.rows.unusable}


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
