"""What refusals and crashes cost."""

import math

import pytest

from rollout_service.core.messages import Generated
from rollout_service.protocol import SetWeights
from tests.support.world import World, config_of


def refused_in(epochs):
    """Row 0 of four is refused in these epochs. Gives the epochs in which it was delivered, and the world."""

    def epoch():
        return (world.journal.cursor - 1) // 4

    def reward(row, index):
        return "refused" if row == 0 and epoch() in epochs else float(index)

    world = World(config_of(groups=1, max_staleness=0, filters=[]), 4, reward)
    delivered = []
    for step in range(32):
        if world.batch(step) == [0]:
            delivered.append(epoch())
        world.update(step + 1)
    return delivered, world


def test_a_row_that_has_worked_outlasts_refusals_that_pass():
    delivered, world = refused_in({1, 3, 4, 6})
    assert delivered[:4] == [0, 2, 5, 7]
    assert not world.run.snapshot().set_aside


@pytest.mark.parametrize(("epochs", "expected"), [({1, 2, 3}, [0]), ({0}, [])])
def test_a_row_that_is_refused_again_and_again_or_never_worked_is_set_aside(epochs, expected):
    delivered, world = refused_in(epochs)
    assert (delivered, world.run.snapshot().set_aside) == (expected, ["rows:0"])


@pytest.fixture
def half_done():
    """Two groups of two. The first samples are scored, with 3 tokens each, and one of the others has a turn of 50."""
    world = World(config_of(max_staleness=0, filters=[]), seconds=lambda _, index: 100 if index else 1)
    world.wait(5)
    world.report(0, Generated(min(world.running), 50))
    world.wait(1)
    assert not world.journal.tokens.get("wasted")
    return world


def test_the_tokens_of_open_groups_are_wasted_by_a_restart_once(half_done):
    half_done.start()
    assert half_done.journal.tokens["wasted"] == 56
    half_done.start()
    assert half_done.journal.tokens["wasted"] == 56


def test_and_by_a_rewind(half_done):
    half_done.seconds = lambda *_: math.inf
    half_done.call(SetWeights, version=0, path="v0", rewind=True)
    assert half_done.journal.tokens["wasted"] == 56


def test_an_engines_crash_wastes_the_turns_of_the_samples_that_begin_again(half_done):
    half_done.crash_engine(0)
    half_done.batch(0)
    half_done.ack(0)
    assert half_done.journal.tokens == {"wasted": 50, "delivered": 12}
    assert not half_done.journal.reported
