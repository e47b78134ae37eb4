import random

import pytest

from rollout_service.server.timeline import Timeline
from tests.support.world import World, config_of


def streak_after(reward, **settings):
    world = World(config_of(**settings), reward=reward)
    world.until(lambda: world.run.snapshot().streak)
    assert not world.failure
    return world.run.snapshot().streak


def test_each_kind_is_named_long_before_the_run_fails():
    failed = streak_after(lambda row, index: "error")
    assert (failed.kind, failed.groups, failed.reason, failed.cause) == ("failed", 3, "reward", "raised KeyError")
    cut_off = streak_after(lambda row, index: "truncated")
    assert (cut_off.kind, cut_off.groups, cut_off.reward, cut_off.truncated) == ("same_reward", 16, 0, 1)
    assert streak_after(lambda row, index: 0.5, filters=[], groups=32).reward == 0.5
    rejected = streak_after(lambda row, index: float(row % 2))
    assert (rejected.kind, rejected.groups) == ("rejected", 16)


@pytest.mark.parametrize("seed", range(3))
def test_hard_prompts_raise_no_alarm_once_their_rate_is_known(seed):
    draw = random.Random(seed)
    solvable = {row for row in range(1000) if draw.random() < 0.1}
    world = World(config_of(groups=40), reward=lambda row, index: float(index and row in solvable))
    alarms = []
    world.until(lambda: alarms.append(world.run.snapshot().streak) or world.journal.filling)
    assert not any(alarms[len(alarms) // 4 :])


def test_a_low_rate_with_no_streak_makes_the_filter_the_bottleneck():
    world = World(config_of(groups=40), reward=lambda row, index: float(index and row % 5 == 0))
    world.until(lambda: len(world.journal.placed) > 20)
    snapshot, timeline = world.run.snapshot(), Timeline()
    timeline.add(snapshot, trainer_waits=True)
    kept = f"{snapshot.rates.acceptance:.0%} of the last {snapshot.rates.groups} groups"
    assert (snapshot.streak, timeline.sentence()) == (None, f"The bottleneck is the filter: it kept {kept}.")
