import random
from collections import Counter

import pytest

from rollout_service import ConfigError, ResubmissionBudgetExceeded
from tests.support.world import Rows, World, config_of


def budgeted(limit, policy="raise", **settings):
    return config_of(budget={"max_resubmissions": limit, "on_exhausted": policy}, **settings)


def test_a_lone_sample_is_kept_by_the_variance_filter():
    world = World(budgeted(0, group_size=1), reward=lambda *_: 0.0)
    assert sorted(world.batch(0)) == [0, 1]


def test_the_message_splits_the_reasons_and_says_what_to_change():
    world = World(budgeted(19, groups=1), reward=lambda row, _: [0.0, 0.0, 1.0, "truncated", "error"][row % 5])
    with pytest.raises(ResubmissionBudgetExceeded) as raised:
        world.batch(0)
    message = str(raised.value)
    assert "all wrong: 8, all right: 4, truncated: 4, errored: 4" in message
    assert "Example (errored): group 4, prompt rows:4: raised KeyError" in message
    assert "What to change: Check that the reward" in message
    assert world.run.snapshot().budget_remaining == 0


@pytest.mark.parametrize(("rejected", "trips"), [(5, False), (6, True)])
def test_the_limit_is_exact(rejected, trips):
    world = World(budgeted(5), reward=lambda row, index: float(index and row >= rejected))
    world.until(lambda: world.failure or world.journal.filling)
    assert bool(world.failure) == trips


def test_generation_stops_within_the_budget():
    world = World(budgeted(10, max_staleness=0), reward=lambda *_: 0.0, capacity=1000)
    world.until(lambda: world.failure)
    world.wait(100)
    assert world.journal.issued <= 2 + 10
    assert not world.running


def test_quick_failures_before_a_slow_success_do_not_trip_it():
    slow = {0, 1}
    world = World(
        budgeted(3), reward=lambda row, i: float(i and row in slow), seconds=lambda row, _: 99 if row in slow else 0.1
    )
    assert sorted(world.batch(0)) == [0, 1]


def test_a_trickle_of_acceptances_does_not_reset_it():
    world = World(budgeted(20, groups=8), reward=lambda row, index: float(index and row % 10 == 0))
    with pytest.raises(ResubmissionBudgetExceeded, match="Batch 0"):
        world.batch(0)


def test_full_batches_outlive_the_failure():
    world = World(budgeted(4), reward=lambda row, index: float(index and row < 2))
    world.until(lambda: world.failure)
    assert sorted(world.batch(0)) == [0, 1]
    world.update(1)
    assert world.journal.weights.version == 1


@pytest.mark.parametrize(("groups", "batches"), [(1, 400), (4, 100), (256, 3)])
def test_the_default_spares_a_run_at_ten_percent_acceptance(groups, batches):
    pick = random.Random(groups)
    config = config_of(groups=groups, max_staleness=None)
    world = World(config, reward=lambda _, index: float(index and pick.random() < 0.1), capacity=256)
    for step in range(batches):
        world.until(lambda step=step: world.journal.filling > step or world.failure)
        world.ack(step)
    assert not world.failure


def test_the_fill_policy_marks_its_fillers():
    world = World(budgeted(5, "fill", groups=3, max_staleness=0), reward=lambda row, index: float(index and row == 1))
    world.batch(0)
    batch = world.journal.batches[0]
    assert Counter(world.journal.queued[group][1].rejected_for for group in batch.groups) == {None: 1, "all_wrong": 2}
    assert world.journal.total("rejected") == 5
    assert batch.stats["acceptance_rate"] == pytest.approx(1 / 8)


def test_a_resume_resets_it():
    world = World(budgeted(5), reward=lambda row, index: float(index and row >= 9), capacity=1)
    world.until(lambda: world.failure)
    world.start()
    assert sorted(world.batch(0)) == [9, 10]


@pytest.mark.parametrize("rows", [3, 1000])
@pytest.mark.parametrize("policy", ["raise", "fill"])
def test_errors_on_every_row_end_the_run_with_the_first_cause(rows, policy):
    world = World(budgeted(10**6, policy), rows, reward=lambda *_: "error")
    with pytest.raises(ResubmissionBudgetExceeded, match=r"The first cause: .*raised KeyError"):
        world.batch(0)


def test_a_set_with_no_usable_row_ends_the_run():
    with pytest.raises(ConfigError, match="No prompt is left"):
        World(config_of(), Rows(2, unusable=[0, 1])).batch(0)
