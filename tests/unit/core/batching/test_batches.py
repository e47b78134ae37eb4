"""Which groups make which batch."""

import pytest

from rollout_service import ClientSuperseded, InvalidRequest
from rollout_service.core import ledger
from rollout_service.protocol import Acknowledge
from tests.support.world import World, config_of


def trained_on(world, steps):
    batches = []
    for step in range(world.config.start_step, world.config.start_step + steps):
        batches.append(world.batch(step))
        world.update(step + 1)
    return batches


def test_a_group_overtakes_a_slow_one_only_while_that_can_make_a_later_batch():
    world = World(config_of(filters=[]), seconds=lambda row, _: 50 if row == 0 else 1 + row / 100)
    assert trained_on(world, 2) == [[1, 2], [3, 0]]


@pytest.mark.parametrize("bound", [0, 1, 2])
def test_prompts_that_outlast_the_window_are_still_trained_on(bound):
    world = World(config_of(groups=5, max_staleness=bound, epochs=1), 100, seconds=lambda row, _: 1 if row % 10 else 40)
    assert sorted(row for batch in trained_on(world, 20) for row in batch) == list(range(100))


def test_each_outcome_frees_its_place_once():
    world = World(config_of(max_staleness=0), reward=lambda row, index: float(index and row % 3 != 0))
    batches = trained_on(world, 30)
    assert [row for batch in batches for row in sorted(batch)] == [row for row in range(90) if row % 3]


@pytest.mark.parametrize("start", [0, 100])
def test_the_window_after_a_resume_equals_a_fresh_one(start):
    world = World(config_of(max_staleness=2, start_step=start, filters=[]))
    world.wait(30)
    assert world.run.snapshot().status.ready_batches == 3
    world.update(start + 3)
    world.start()
    world.wait(30)
    assert (world.run.snapshot().status.ready_batches, world.journal.balance()["open"]) == (3, 0)


def test_a_crash_reissues_the_open_prompt_and_keeps_the_surplus():
    world = World(config_of(groups=4, max_staleness=3, filters=[]), seconds=lambda row, _: 1 if row else 100)
    world.wait(20)
    assert world.journal.balance()["queued"] == 15
    world.start()
    assert sorted(row for batch in trained_on(world, 8) for row in batch)[:17] == list(range(17))
    assert world.journal.counts["discarded"] == {"restart": 1}


def test_a_stopped_trainer_stops_generation_and_is_no_stall():
    world = World(config_of(max_staleness=None))
    world.wait(60)
    issued = world.journal.issued
    world.wait(2 * world.config.budget.stall_seconds)
    assert (world.journal.issued, world.run.snapshot().activity) == (issued, "waiting_for_trainer")


def test_one_row_cycles_with_new_seeds():
    world = World(config_of(groups=4), rows=1)
    assert trained_on(world, 3) == [[0] * 4] * 3
    assert all(len(samples) == 1 for samples in world.seeds.values())


def test_epochs_shuffle_anew_and_end_with_a_short_batch():
    def order(seed):
        world = World(config_of(groups=8, epochs=2, shuffle=True, seed=seed, filters=[]), rows=10)
        assert [len(batch) for batch in trained_on(world, 3)] == [8, 8, 4]
        assert world.run.snapshot().activity == "finished"
        return [entry.ticket % 10 for entry in world.entries if isinstance(entry, ledger.Issued)]

    assert sorted(order(1)[:10]) == sorted(order(1)[10:]) == list(range(10))
    assert order(1)[:10] != order(1)[10:]
    assert order(1) != order(2)


def test_stats_report_reward_on_both_sides_of_the_filter():
    world = World(config_of(max_staleness=0), reward=lambda row, index: float(index and row % 2))
    world.batch(0)
    stats = world.journal.batches[0].stats
    assert (stats["reward_before_filter"], stats["reward_after_filter"]) == (0.25, 0.5)
    assert (stats["acceptance_rate"], stats["rejected"]) == (0.5, {"all_wrong": 2})
    assert (stats["mean_response_tokens"], stats["mean_rejected_response_tokens"]) == (3, 3)


def test_filters_that_are_off_report_nothing():
    world = World(config_of(filters=[]), reward=lambda *_: 0.0)
    world.batch(0)
    assert world.journal.batches[0].stats["rejected"] == {}
    assert "rejected" not in world.run.snapshot().counts


def test_a_rewind_reissues_acknowledged_prompts_and_shuts_out_the_earlier_client():
    world = World(config_of(max_staleness=0, filters=[]))
    before = trained_on(world, 4)
    assert world.update(1, rewind=True) == 1
    assert sorted(world.batch(1)) == sorted(before[1])
    assert world.journal.balance()["delivered"] == 2
    with pytest.raises(ClientSuperseded):
        world.call(Acknowledge, step=1, lineage=0)


def test_calls_that_make_no_sense_change_nothing():
    world = World(config_of(max_staleness=0))
    trained_on(world, 2)
    with pytest.raises(InvalidRequest, match=r"rewind\(1"):
        world.update(1)
    with pytest.raises(InvalidRequest, match="start_step"):
        world.update(500)
    with pytest.raises(InvalidRequest, match="not complete"):
        world.ack(7)
    assert (world.journal.weights.version, world.journal.next_step) == (2, 2)
