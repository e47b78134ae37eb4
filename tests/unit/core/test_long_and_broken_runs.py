import pytest

from rollout_service import ResubmissionBudgetExceeded
from rollout_service.core.batching.failures import Failures
from rollout_service.core.control import evaluation
from rollout_service.protocol import Evaluate
from tests.support.world import World, config_of


def test_the_status_keeps_the_latest_result_of_every_set(monkeypatch):
    monkeypatch.setattr(evaluation, "KEPT_RESULTS", 4)
    names = [f"set{number}" for number in range(500)]
    world = World(config_of(evaluations=[{"path": "held.txt", "name": name} for name in names]))
    for name in [*names, *["set7"] * 10]:
        world.call(Evaluate, name=name)
    kept = [result.name for result in world.run.snapshot().status.evaluations]
    assert kept == [*names[:7], *names[8:], *["set7"] * 5]


@pytest.mark.parametrize("clean_row", [None, 1])
def test_a_run_of_a_few_batches_fails_if_every_episode_was_broken(clean_row):
    config = config_of(filters=[], max_staleness=None)
    world = World(config, reward=lambda row, index: 1.0 if row == clean_row else "broken", last_step=1)
    world.until(lambda: world.journal.filling > 1)
    assert type(world.failure) is (type(None) if clean_row else ResubmissionBudgetExceeded)
    world.start()
    world.until(lambda: world.failure or world.run.snapshot().activity == "finished")
    assert type(world.failure) is (type(None) if clean_row else ResubmissionBudgetExceeded)


def test_no_row_is_set_aside_for_what_its_machine_lacked():
    failures = Failures(5, rows=1, any_succeeded=False)
    assert [failures.failed(0, "machine", "the disk was full") for _ in range(5)] == [False] * 5
    assert (failures.widespread, failures.first_cause) == (True, "the disk was full")


def test_a_finished_pass_of_broken_episodes_fails_each_time():
    config = config_of(filters=[], max_staleness=None, epochs=1, budget={"max_failures_in_a_row": 10**6})
    world = World(config, rows=8, reward=lambda row, index: "broken")
    for _ in range(2):
        world.until(lambda: world.failure or world.run.snapshot().activity == "finished")
        assert "The run's 8 groups all errored" in str(world.failure)
        world.start()
