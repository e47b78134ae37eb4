"""Which engines a resumed run has."""

import pytest

from rollout_service import EngineFailed, StorageError
from rollout_service.actors import gpus
from rollout_service.actors.roster import Member, Roster
from tests.support.world import config_of


def engine_of(**settings):
    return config_of(engine=settings).engine


def test_the_fleet_is_as_it_was_left_until_its_setting_is_edited(tmp_path):
    roster = Roster(tmp_path, engine_of(replicas=2))
    assert (roster.in_use, list(tmp_path.iterdir())) == ([0, 1], [])
    roster.add(Member(call="a"))
    roster.drain(0)
    assert Roster(tmp_path, engine_of(replicas=2, max_restarts=9)).in_use == [1, 2]
    assert Roster(tmp_path, engine_of(replicas=3)).in_use == [0, 1, 2]
    assert Roster(tmp_path, engine_of(replicas=2)).in_use == [0, 1]


def test_a_fleet_that_was_drained_to_nothing_is_the_configs_again_and_damage_is_named(tmp_path):
    Roster(tmp_path, engine_of()).drain(0)
    assert Roster(tmp_path, engine_of()).in_use == [0]
    (tmp_path / "engines.json").write_text("{")
    with pytest.raises(StorageError, match=r"engines\.json is damaged"):
        Roster(tmp_path, engine_of())


@pytest.mark.parametrize("waits", [False, True])
def test_only_engines_beyond_the_configs_number_may_lack_gpus(monkeypatch, waits):
    def allocate(replicas, engines):
        numbers = iter(range(engines))
        monkeypatch.setattr(gpus, "reserve", lambda _: next(numbers))
        removed.clear()
        return gpus.allocate(engine_of(replicas=replicas, gpus_per_replica=1), engines)

    removed = []
    monkeypatch.setattr(gpus.ray_environment, "has_cluster", lambda: waits)
    monkeypatch.setattr(gpus, "shortage", lambda engines, _: "There are 2 GPUs." if engines > 2 else None)
    monkeypatch.setattr(gpus, "_wait_for", lambda reservations, _: reservations[:2])
    monkeypatch.setattr(gpus.ray.util, "remove_placement_group", removed.append)
    assert allocate(replicas=4, engines=2) == [0, 1]
    assert (allocate(replicas=1, engines=4), removed) == ([0, 1], [2, 3] if waits else [])
    with pytest.raises(EngineFailed, match="There are 2 GPUs"):
        allocate(replicas=3, engines=4)
