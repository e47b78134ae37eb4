"""Engine health, weight updates and evaluations."""

import random

import pytest

from rollout_service import EngineFailed, InvalidRequest, RolloutStalled, WeightsRefused
from rollout_service.core import events
from rollout_service.core.control.evaluation import pass_at_k
from rollout_service.core.messages import EngineInfo
from rollout_service.protocol import Evaluate, Pause, Resume, SetWeights
from tests.support.world import World, config_of


def states(world):
    return [engine.state for engine in world.run.snapshot().engines]


def test_a_restarted_engine_gets_no_samples_before_it_is_given_the_current_weights():
    world = World(config_of(groups=20, engine={"replicas": 2}))
    world.batch(0)
    world.update(1)
    world.crash_engine(0)
    world.generated.clear()
    world.until(lambda: states(world)[0] == "loading")
    world.batch(2)
    assert world.loaded_weights[0].version == 1
    assert all(world.oldest[group] == 1 for group in world.journal.batches[2].groups)


def test_an_update_that_fails_on_one_engine_leaves_that_one_out():
    world = World(config_of(engine={"replicas": 2}, max_staleness=0))
    world.batch(0)
    world.refuses = lambda engine, _: engine == 1
    world.update(1)
    world.wait(3)
    world.generated.clear()
    assert states(world) == ["serving", "needs_weights"]
    world.batch(1)
    world.refuses = lambda *_: False
    world.update(2)
    world.wait(3)
    assert states(world) == ["serving", "serving"]


def test_an_engine_shows_each_state_of_its_life_and_late_news_does_not_revive_it():
    world = World(config_of(engine={"replicas": 2}))
    seen = []

    def follow(seconds):
        deadline = world.now + seconds
        while world.now < deadline:
            if seen[-1:] != states(world)[:1]:
                seen.append(states(world)[0])
            world.step()

    follow(10)
    world.update(1)
    world.wait(1)
    world.crash_engine(0)
    follow(10)
    world.call(Pause)
    follow(1)
    world.handle(events.DrainRequested(0))
    follow(10)
    assert seen == ["starting", "serving", "down", "starting", "loading", "serving", "paused", "draining", "drained"]

    world.handle(events.EngineConnected(0, EngineInfo(16, world.journal.weights)))
    world.handle(events.EngineAnswered(0, world.journal.weights))
    world.crash_engine(0)
    [engine, _] = world.run.snapshot().engines
    assert (engine.state, engine.capacity, engine.version, engine.cause) == ("drained", 0, None, None)


def test_a_refused_update_restores_the_old_weights():
    world = World(config_of())
    world.batch(0)
    world.refuses = lambda _, weights: weights.version == 1
    with pytest.raises(WeightsRefused, match="0 stays current: engine 0: bad weights"):
        world.update(1)
    world.batch(1)
    world.wait(2)
    assert (world.loaded_weights[0].version, world.journal.next_step) == (0, 0)


def test_tensors_are_needed_again_after_a_crash():
    world = World(config_of(max_staleness=0))
    world.batch(0)
    world.call(SetWeights, version=1)
    world.crash_engine(0)
    world.wait(2 * world.config.budget.stall_seconds)
    assert world.run.snapshot().problem.error == "WeightsNeeded"
    world.call(SetWeights, version=1)
    assert len(world.batch(1)) == 2


@pytest.mark.parametrize("poison", ["crash", "fault"])
def test_a_poisonous_row_is_set_aside_and_its_neighbours_are_not(poison):
    world = World(config_of(groups=9, epochs=2), 10, reward=lambda row, index: poison if row == 3 else float(index))
    rows = world.batch(0) + world.batch(1)
    assert sorted(rows) == sorted([0, 1, 2, 4, 5, 6, 7, 8, 9] * 2)
    assert world.run.snapshot().set_aside == ["rows:3"]


def test_an_engine_that_keeps_crashing_ends_the_run_with_the_first_cause():
    world = World(config_of(engine={"max_restarts": 2}), reward=lambda *_: "crash")
    with pytest.raises(EngineFailed, match="The first cause: crashed"):
        world.batch(0)


def test_a_stall_names_what_was_awaited():
    world = World(config_of(budget={"stall_seconds": 30}, max_staleness=0, filters=[]), seconds=lambda *_: 10**6)
    with pytest.raises(RolloutStalled, match="Awaited: 4 samples from the engines"):
        world.batch(0)
    assert 30 < world.now < 33


def test_the_next_update_waits_for_an_evaluation():
    config = config_of(evaluations=[{"path": "held.txt", "samples": 4, "every": 2}], max_staleness=4)
    world = World(config, seconds=lambda *_: 5)
    for step in range(5):
        world.batch(step)
        if step in (0, 2, 4):
            world.update(step + 1)
    world.wait(30)
    results = world.run.snapshot().status.evaluations
    assert [result.version for result in results] == [0, 3, 5]
    assert (results[0].mean_reward, results[0].prompts, results[0].pass_at_k[4]) == (0.5, 3, 1.0)
    assert {message.least_version for _, message in world.generated if message.evaluation} == {0, 3, 5}


def test_evaluations_stay_out_of_the_ledger():
    world = World(config_of(evaluations=["held.txt"]))
    world.wait(30)
    before = world.journal.balance()
    assert world.call(Evaluate).name == "held"
    assert world.journal.balance() == before
    with pytest.raises(InvalidRequest, match="Name one of held"):
        world.call(Evaluate, name="other")


@pytest.mark.parametrize(("max_staleness", "engines"), [(1, 1), (0, 2)])
def test_a_group_is_spread_over_the_engines_only_on_policy(max_staleness, engines):
    world = World(config_of(group_size=4, max_staleness=max_staleness, engine={"replicas": 2}, filters=[]))
    world.batch(0)
    world.wait(5)
    world.generated.clear()
    world.update(1)
    world.batch(1 + max_staleness)
    last = world.generated[-1][1].group_id
    assert len({engine for engine, message in world.generated if message.group_id == last}) == engines


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1.0]


def test_a_pause_stops_the_clock_and_takes_updates():
    world = World(config_of(max_staleness=0))
    world.batch(0)
    world.call(Pause, release_memory=True)
    world.update(1)
    world.generated.clear()
    world.wait(2 * world.config.budget.stall_seconds)
    assert (world.run.snapshot().activity, world.generated) == ("paused", [])
    world.call(Resume)
    assert len(world.batch(1)) == 2


def test_innocent_samples_that_saw_two_crashes_still_run_side_by_side():
    world = World(config_of(groups=32, filters=[], max_staleness=0), seconds=lambda *_: 60, capacity=64)
    for _ in range(2):
        world.wait(5)
        world.crash_engine(0)
    world.batch(0)
    assert world.now < 80


def test_the_search_for_a_poisonous_row_spends_neither_restarts_nor_budget():
    config = config_of(groups=200, filters=[], engine={"max_restarts": 6}, budget={"max_resubmissions": 0})
    world = World(
        config, reward=lambda row, _: 1.0 if row else "crash", seconds=lambda row, _: 9 if row else 1, capacity=999
    )
    assert 0 not in world.batch(0) + world.batch(1)
    assert world.journal.counts["failed"] == {"engine": 1}


@pytest.mark.parametrize("seed", range(5))
def test_a_flaky_reward_does_not_set_the_only_row_aside(seed):
    pick = random.Random(seed)
    world = World(
        config_of(groups=8, group_size=8),
        1,
        lambda _, i: "error" if pick.random() < 0.03 else float(i % 2),
        capacity=64,
    )
    for step in range(20):
        world.batch(step)
        world.update(step + 1)
    assert world.journal.total("failed") > 3


def test_an_update_outlasts_an_engine_that_hangs_while_loading_it():
    world = World(config_of(budget={"stall_seconds": 20}))
    world.batch(1)
    call = world.call(SetWeights, wait=False, version=1, path="v1")
    world.sessions[0] += 1  # the load never ends
    world.wait(60)
    world.crash_engine(0)
    world.until(lambda: call in world.replies)
    assert world.journal.weights.version == 1
