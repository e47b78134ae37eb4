"""The whole scheduling policy on simulated engines, in virtual time."""

import pytest

from rollout_service.core.events import DrainRequested
from tests.support.fleet_world import FleetWorld
from tests.support.workloads import WORKLOADS

REASONING, AGENT, LONGTAIL = (WORKLOADS[name] for name in ("reasoning", "agent", "longtail"))


def states(world):
    return [engine.state for engine in world.run.snapshot().engines]


def test_full_engines_stay_busy_and_none_of_their_requests_is_doubted():
    world = FleetWorld(REASONING.but(engines=2, groups=16))
    assert world.train(15)["share_of_limit"] > 0.9
    assert ([worker.doubted for worker in world.workers], world.warnings) == ([[], []], [])


def test_episodes_keep_their_caches_only_if_memory_is_counted():
    workload = AGENT.but(engines=1, groups=8, stall_seconds=600)
    counted, blind = (FleetWorld(workload, memory).train(7)["prefilled_per_decoded"] for memory in (True, False))
    assert counted < 4 < 8 < blind


def test_the_caches_of_episodes_at_slow_tools_do_not_idle_the_engine():
    world = FleetWorld(AGENT.but(engines=1, groups=32, max_staleness=4, tool_seconds=2, stall_seconds=600))
    world.wait(40)
    used = [world.wait(1) or world.workers[0].engine.reading().used_tokens for _ in range(30)]
    assert sum(used) / len(used) > 0.5 * AGENT.hardware.memory


@pytest.mark.parametrize(("workload", "floor"), [(LONGTAIL, 0.62), (AGENT, 0.55)])
def test_a_slow_engine_is_named_costs_only_its_own_share_and_is_taken_back(workload, floor):
    world = FleetWorld(workload)
    world.workers[2].engine.slowdown = 20
    assert world.train(9)["share_of_limit"] > floor
    world.wait(1)
    assert states(world) == ["serving", "serving", "slow", "serving"]
    assert [warning.split(":")[0] for warning in world.warnings] == ["Engine 2 is slow"]
    world.workers[2].engine.slowdown = 1
    for step in range(9, 17):
        world.batch(step)
        world.update(step + 1)
    assert "slow" not in states(world)


def test_a_slow_engine_keeps_working_while_no_batch_can_wait_for_it():
    world = FleetWorld(LONGTAIL.but(max_staleness=None))
    world.workers[0].engine.slowdown = 5
    world.wait(12)
    assert (states(world)[0], world.total("aborted")) == ("slow", 0)
    assert world.workers[0].engine.reading().running == 64


def test_a_slow_engine_gives_up_what_it_was_given_in_good_time_once_that_falls_due():
    world = FleetWorld(LONGTAIL.but(max_staleness=None), filters=[], last_step=60)
    world.workers[0].engine.slowdown = 5
    for step in range(61):
        began = world.now
        world.batch(step)
        world.ack(step)
        if step == 50:
            assert world.workers[0].engine.reading().running > 0
            world.workers[0].engine.slowdown = 200
    assert world.now - began < 15


@pytest.mark.parametrize("slowdown", [1, 20])
def test_no_token_is_made_twice_when_samples_move(slowdown):
    world = FleetWorld(LONGTAIL.but(max_staleness=0), filters=[])
    world.workers[0].engine.slowdown = slowdown
    world.wait(2)
    world.handle(DrainRequested(1))
    world.wait(1.5)
    assert states(world)[1] == "drained"
    world.batch(0)
    assert world.total("aborted") > 10
    assert world.total("decoded") == sum(sum(s.turns) for group in world.scripts.values() for s in group.values())
