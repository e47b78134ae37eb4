from collections import Counter

import pytest

from rollout_service.core import ledger
from tests.support.world import World, config_of


def run(world, steps):
    for step in range(world.journal.next_step, world.journal.next_step + steps):
        world.batch(step)
        world.update(step + 1)


def visits(world):
    return Counter(entry.ticket % 40 for entry in world.entries if isinstance(entry, ledger.Issued))


@pytest.fixture
def world():
    """Of 40 prompts, the first 10 teach something."""
    return World(config_of(groups=5, skipping=True), 40, lambda row, index: float(index and row < 10), capacity=4)


def test_hopeless_prompts_are_skipped_but_never_for_good(world):
    run(world, 60)
    counts = visits(world)
    assert min(counts[row] for row in range(10)) >= 30
    assert all(30 / 6 <= counts[row] < 30 / 2 for row in range(10, 40))
    assert world.run.snapshot().history_skips + world.journal.issued >= world.journal.cursor > world.journal.issued


def test_a_prompt_that_becomes_learnable_comes_back(world):
    run(world, 30)
    world.reward = lambda row, index: float(index and row < 11)
    run(world, 14)
    world.entries.clear()
    run(world, 22)
    assert abs(visits(world)[10] - visits(world)[0]) <= 1


def test_the_history_survives_a_resume(world):
    run(world, 30)
    world.start()
    world.entries.clear()
    run(world, 6)
    assert sum(count for row, count in visits(world).items() if row >= 10) <= 30  # one turn each, in 3 epochs
    assert world.journal == world.ledger


def test_it_is_off_by_default():
    world = World(config_of(groups=5), 40, lambda row, index: float(index and row < 10))
    run(world, 20)
    assert world.run.snapshot().history_skips is None
    assert min(visits(world).values()) >= 9
