"""Which weights a version may stand for, and what an adapter goes on top of."""

import pytest

from rollout_service import InvalidRequest, WeightsRefused
from rollout_service.core import events
from rollout_service.core.messages import NO_CHANGE
from rollout_service.protocol import SetWeights
from tests.support.world import World, config_of


def trained(engines=1, **first):
    world = World(config_of(engine={"replicas": engines}))
    world.batch(0)
    world.call(SetWeights, version=1, contents={"digest": "a:1"}, **first)
    world.wait(2)
    return world


@pytest.mark.parametrize("digest", ["b", "b:1", "a:2"])
def test_other_weights_under_the_current_version_are_refused_also_after_a_restart(digest):
    world = trained(path="v1")
    world.start()
    with pytest.raises(WeightsRefused, match=r"call rewind\(1, weights\)"):
        world.update(1, contents={"digest": digest})
    assert world.update(1, contents={"digest": digest}, rewind=True) == 1
    assert world.journal.digest == digest


@pytest.mark.parametrize("digest", ["a", "a:1"])
def test_the_same_tensors_again_halt_no_engine_and_mend_one_that_has_lost_them(digest):
    world = trained()
    before = world.loaded_weights[0]
    world.call(SetWeights, version=1, contents={"digest": digest})
    assert world.loaded_weights[0] == before
    world.crash_engine(0)
    world.wait(5)
    with pytest.raises(WeightsRefused, match="not its own"):
        world.call(SetWeights, version=1, contents={"digest": "b"})
    world.call(SetWeights, version=1, contents={"digest": digest})
    assert world.loaded_weights[0].version == 1


def test_the_first_version_is_the_configs_model():
    world = World(config_of())
    world.batch(0)
    with pytest.raises(WeightsRefused, match="not its own"):
        world.update(0, contents={"digest": "b", "starting_digest": "a"})
    world.call(SetWeights, version=0, contents={"digest": "a", "starting_digest": "a"})
    world.update(0, contents={"digest": NO_CHANGE, "adapter": "new"})
    assert (world.journal.weights.origin, world.journal.weights.adapter) == ("model", None)


def test_a_new_adapter_cannot_take_the_place_of_a_trained_one():
    world = World(config_of())
    world.batch(0)
    world.update(1, contents={"digest": "a", "adapter": "trained"})
    with pytest.raises(WeightsRefused, match="not its own"):
        world.update(1, contents={"digest": NO_CHANGE, "adapter": "new"})


def test_an_adapter_goes_on_the_last_folder_but_not_on_tensors_or_later_weights():
    world = trained(path="full")
    world.batch(1)
    world.update(2, contents={"digest": "b", "adapter": "x"})
    assert (world.journal.weights.base.path, world.journal.weights.base.version) == ("full", 1)
    with pytest.raises(WeightsRefused, match="of the later version 1"):
        world.update(0, contents={"digest": "c", "adapter": "y"}, rewind=True)
    world = trained()
    world.batch(1)
    with pytest.raises(WeightsRefused, match="Send them as a folder first"):
        world.update(2, contents={"digest": "b", "adapter": "x"})


def test_the_only_engine_with_weights_that_came_as_tensors_is_not_drained():
    world = trained(engines=3)
    world.crash_engine(2)
    world.wait(5)
    world.handle(events.DrainRequested(0))
    with pytest.raises(InvalidRequest, match="Engine 1 alone has the newest weights"):
        world.handle(events.DrainRequested(1))
    world.batch(1)
    world.call(SetWeights, version=2)
    world.wait(2)
    world.handle(events.DrainRequested(1))
    assert len(world.batch(2)) == 2
