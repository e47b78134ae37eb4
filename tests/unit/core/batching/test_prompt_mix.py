"""Several prompt sets with weights."""

import contextlib
import itertools
import random
from collections import Counter

import pytest

from rollout_service import ResubmissionBudgetExceeded
from tests.support.world import Rows, World, config_of

SETS = [{"path": "easy.txt", "weight": 1}, {"path": "hard.txt", "weight": 3}]
FIRST_HARD = 100


def world_of(hard_acceptance, seed=0, **settings):
    pick = random.Random(seed)

    def reward(row, index):
        return float(index and pick.random() < (hard_acceptance if row >= FIRST_HARD else 0.9))

    return World(config_of(8, prompts=SETS, **settings), Rows(130, starts=(0, FIRST_HARD)), reward, seed=seed)


def train(world, steps):
    for step in range(steps):
        world.batch(step)
        world.update(step + 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_weights_hold_among_delivered_groups_also_across_a_crash(seed):
    world = world_of(0.2, seed)
    delivered = Counter()
    for step in range(40):
        delivered.update("hard" if row >= FIRST_HARD else "easy" for row in world.batch(step))
        world.update(step + 1)
        if step == 20:
            world.start()
    assert delivered["hard"] / delivered.total() == pytest.approx(0.75, abs=0.03)
    assert world.run.snapshot().rates.acceptance_by_set == pytest.approx({"easy": 0.9, "hard": 0.2}, abs=0.15)


def test_a_hopeless_set_is_named():
    world = world_of(0, budget={"max_resubmissions": 50})
    with pytest.raises(ResubmissionBudgetExceeded, match="The set 'hard' used most of the budget"):
        train(world, 5)


@pytest.mark.parametrize("seed", range(4))
def test_a_finished_run_stays_finished_until_it_gets_more_epochs(seed):
    def batches_from(first):
        with contextlib.suppress(StopIteration):
            for step in itertools.count(first):
                yield world.batch(step)
                world.update(step + 1)

    world = world_of(0.9, seed, epochs=1)
    steps = len(list(batches_from(0)))
    issued = world.journal.issued
    assert issued < 100  # the easy set has rows left
    world.start()
    world.wait(10)
    assert (world.run.snapshot().activity, world.journal.issued) == ("finished", issued)
    world.config = world.config.model_copy(update={"epochs": 2})
    world.start()
    assert len(list(batches_from(steps))) >= steps - 1
