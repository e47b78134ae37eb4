"""Which samples a worker lets onto its engine."""

from rollout_service.core.messages import EngineLoad
from rollout_service.worker.scheduler import Scheduler


def asked(scheduler, groups, context, now=0.0):
    for group in groups:
        scheduler.ask((group, 0), context, now)
    return [group for group, _ in scheduler.start(now)]


def taught(length, memory=10_000):
    """One that has seen samples gain this many tokens."""
    scheduler = Scheduler(1000, memory, max_new_tokens=4000)
    for group in range(-500, 0):
        asked(scheduler, [group], 100)
        scheduler.turn_ended((group, 0), length, 0)
        scheduler.leave((group, 0), finished=True)
    return scheduler


def test_without_memory_the_slots_go_to_the_samples_that_are_due_first():
    scheduler = Scheduler(2, None, 100)
    assert asked(scheduler, [7, 5, 9, 3], 10**6) == [3, 5]
    scheduler.leave((7, 0), finished=False)
    scheduler.turn_ended((3, 0), 10, 0)
    assert asked(scheduler, [8], 10) == [8]


def test_slots_cap_an_engine_with_ample_memory():
    assert len(asked(Scheduler(5, 10**9, 100), range(50), 10)) == 5


def test_fewer_start_once_samples_have_been_seen_to_grow_long():
    short, long = (len(asked(taught(length), range(500), 100)) for length in (20, 2000))
    assert (short, long) == (100, 12)


def test_a_sample_too_large_for_the_estimate_still_runs_on_an_idle_engine():
    assert asked(taught(20), [0, 1], 50_000) == [0]


def test_an_episode_at_a_tool_counts_with_its_cache_until_it_leaves():
    scheduler = taught(20)
    assert asked(scheduler, range(4), 3000) == [0, 1, 2]
    scheduler.turn_ended((0, 0), 20, 0)
    assert scheduler.start(0) == []
    scheduler.leave((0, 0), finished=True)
    assert scheduler.start(0) == [(3, 0)]


def test_under_pressure_the_episode_due_last_waits_and_the_first_does_not():
    scheduler = taught(20)
    asked(scheduler, range(3), 3000)
    for group, started in ((0, [0]), (2, [])):
        scheduler.turn_ended((group, 0), 20, 0)
        assert asked(scheduler, [group], 4200 - 500 * group) == started
    assert asked(scheduler, [3], 10) == []  # nor does a new one pass it
    scheduler.leave((0, 0), finished=False)
    assert scheduler.start(0) == [(2, 0), (3, 0)]


def test_the_engine_s_count_frees_memory_for_a_shared_prompt():
    scheduler = taught(20)
    running = len(asked(scheduler, range(8), 4000))
    for _ in range(6):
        scheduler.read(EngineLoad(running, 0, 4000 + running), 0, 0)
        running += len(scheduler.start(0))
    assert running == 8


def test_nothing_is_added_to_a_backlog_inside_the_engine():
    scheduler = taught(20)
    asked(scheduler, range(20), 100)
    scheduler.read(EngineLoad(15, 5, 1500), 0, 0)
    assert (asked(scheduler, [20], 100), scheduler.room(0)) == ([], 17)
