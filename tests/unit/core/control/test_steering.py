"""Changes to a live run, in virtual time. test_core_properties.py plays them under random faults."""

import contextlib
import itertools
from collections import Counter

import pytest

from rollout_service import ClientSuperseded, InvalidRequest
from rollout_service.core import events, seeds
from rollout_service.core.batching.prompt_sampler import VisitOrder
from rollout_service.core.changes import FleetChange
from rollout_service.core.ledger import Steered
from rollout_service.protocol import AddedRange, Evaluate
from tests.support.world import Rows, World, config_of

FIRST_HARD = 1000


def sets(easy=1, hard=0, **of_hard):
    return [{"path": "easy.txt", "weight": easy}, {"path": "hard.txt", "weight": hard, **of_hard}]


def two_sets(**settings):
    return World(config_of(8, **{"prompts": sets()} | settings), Rows(2000, starts=(0, FIRST_HARD)))


def train(world, steps=None):
    """The turns of so many further batches, or of all that are left."""
    turns = []
    with contextlib.suppress(StopIteration):
        for step in itertools.islice(itertools.count(world.journal.next_step), steps):
            world.batch(step)
            turns += world.turns(step)
            world.update(step + 1)
    return turns


def hard_share(turns):
    return sum(row >= FIRST_HARD for _, row in turns) / len(turns)


def resume_with(world, **settings):
    world.config = config_of(8, **{"prompts": sets()} | settings)
    world.start()


def test_new_weights_hold_from_the_change_on_and_make_up_for_nothing():
    world = two_sets(max_staleness=0)
    assert hard_share(train(world, 20)) == 0
    world.steer(weights={"hard": 1})
    train(world, 1)  # it was under way
    assert [hard_share(train(world, 1)) for _ in range(5)] == [0.5] * 5
    world.steer(weights={"easy": 0})
    train(world, 1)
    world.start()
    train(world, 1)  # it has the prompts that are issued again
    assert hard_share(train(world, 5)) == 1


def test_a_light_set_gets_its_share_although_the_weights_change_at_every_step():
    world = two_sets()
    turns = []
    for step in range(100):
        world.steer(weights={"easy": 98 + step % 2, "hard": 2})
        turns += train(world, 1)
    assert hard_share(turns) == pytest.approx(0.02, abs=0.003)


def test_a_rewind_undoes_no_change_and_the_prompts_that_come_again_are_not_made_up_for():
    world = two_sets(max_staleness=0)
    before = train(world, 10)
    world.steer(weights={"hard": 1}, max_new_tokens=77)
    world.add_rows(5, "easy")
    world.update(0, rewind=True)
    assert sorted(train(world, 10)) == sorted(before)
    train(world, 1)
    assert [hard_share(train(world, 1)) for _ in range(5)] == [0.5] * 5
    assert (len(world.rows), world.generated[-1][1].max_new_tokens) == (2005, 77)


def test_on_a_resume_a_change_holds_unless_its_own_setting_has_been_edited():
    def limits():
        train(world, 3)
        world.generated.clear()
        share = hard_share(train(world, 4))
        return {(each.row >= FIRST_HARD, each.max_new_tokens) for _, each in world.generated}, share

    world = two_sets(max_staleness=0)
    world.steer(weights={"hard": 1}, max_new_tokens=50)
    resume_with(world, max_staleness=0, epochs=9)
    assert (limits(), world.warnings) == (({(False, 50), (True, 50)}, 0.5), [])
    resume_with(world, max_staleness=0, prompts=sets(sampling={"max_new_tokens": 60}))
    assert limits() == ({(False, 50), (True, None)}, 0.5)
    assert world.run.snapshot().status.max_new_tokens == 60
    resume_with(world, max_staleness=0, prompts=sets(hard=3))
    assert limits() == ({(False, 50), (True, None)}, 0.75)
    resume_with(world, max_staleness=0)  # undoing the edits revives nothing
    assert limits() == ({(False, 50)}, 0)
    assert len(world.warnings) == 2


def test_a_limit_is_for_later_groups_and_never_for_an_evaluation():
    world = two_sets(prompts=sets(hard=1), evaluations=["held.txt"])
    world.until(lambda: world.running)
    admitted = world.journal.issued
    world.steer(max_new_tokens={"hard": 2000})
    assert world.run.snapshot().status.max_new_tokens == 2000
    world.crash_engine(0)  # so that the open groups are sent again
    train(world, 4)
    world.call(Evaluate)
    for _, each in world.generated:
        is_steered = each.row >= FIRST_HARD and each.group_id >= admitted and not each.evaluation
        assert each.max_new_tokens == (2000 if is_steered else None)


def test_prompts_that_no_longer_fit_when_they_come_again_do_not_end_the_run():
    world = World(config_of(8), 1000)
    train(world, 20)
    world.steer(max_new_tokens=4000)
    world.rows.unusable = set(range(200))
    world.update(0, rewind=True)
    assert min(world.batch(0)) == 200


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "nothing to change"),
        ({"weights": {"easy": 0}}, "Every set's weight would be 0"),
        ({"weights": {"hard": 1, "hrad": 1}}, "no set 'hrad', only easy, hard"),
        ({"weights": {"hard": 1}, "max_new_tokens": {"held": 9}}, "'held' is an evaluation"),
        ({"max_new_tokens": 9, "unusable": "hard:1 is too long"}, "no prompt to use: hard:1 is too long"),
    ],
)
def test_a_call_that_is_refused_changes_nothing(fields, message):
    world = two_sets(evaluations=["held.txt"])
    with pytest.raises(InvalidRequest, match=message):
        world.steer(**fields)
    assert not world.journal.steering.changes


def test_a_run_without_weights_refuses_them_and_a_superseded_trainer_cannot_steer():
    world = two_sets(prompts=sets(None, None))
    with pytest.raises(InvalidRequest, match="give every set a weight in the config"):
        world.steer(weights={"hard": 1})
    with pytest.raises(InvalidRequest, match="Name the set: this run has easy, hard"):
        world.add_rows(1)
    world.update(0, rewind=True)
    with pytest.raises(ClientSuperseded):
        world.steer(max_new_tokens=9, lineage=0)


@pytest.mark.parametrize("weight", [None, 1])
def test_added_rows_join_the_current_epoch_also_in_a_run_that_had_used_up_its_own(weight):
    world = World(
        config_of(2, max_staleness=0, prompts=[{"path": "p.txt", "weight": weight}], epochs=3, shuffle=True), 9
    )
    turns = train(world, 6)
    assert world.add_rows(4) == AddedRange("p", 10, 4)
    turns += train(world)
    world.start()
    assert world.add_rows(3) == AddedRange("p", 14, 3)
    turns += train(world)
    first_epochs = [0] * 9 + [1] * 4 + [2] * 3
    assert Counter(turns) == Counter(
        (epoch, row) for row, first in enumerate(first_epochs) for epoch in range(first, 3)
    )


@pytest.mark.parametrize("weight", [None, 1])
def test_a_lower_limit_brings_back_the_last_rows_of_a_run_that_had_ended_without_them(weight):
    world = World(
        config_of(2, prompts=[{"path": "p.txt", "weight": weight}], epochs=1), Rows(10, unusable=range(6, 10))
    )
    assert len(train(world)) == 6
    world.rows.unusable = set()
    world.steer(max_new_tokens=8)
    assert sorted(row for _, row in train(world)) == [6, 7, 8, 9]


def test_skipping_learns_about_added_rows_and_keeps_what_it_knew():
    world = World(config_of(2, skipping=True), 6, lambda row, index: float(index and row % 2))
    train(world, 20)
    known = bytes(world.journal.history.records)
    world.add_rows(4)
    assert world.journal.history.records == known
    train(world, 60)
    visits = Counter(message.row for _, message in world.generated if message.row >= 6)
    assert max(visits[6], visits[8]) < min(visits[7], visits[9]) / 2


def test_an_addition_changes_no_turn_before_the_end_of_its_epoch():
    order = VisitOrder(range(100, 150), source=1, seed=7)
    as_released = [
        100 + row for epoch in (0, 1) for row in seeds.permutation(50, seeds.derive("shuffle", 7, epoch) ^ 1)
    ]
    order.extend(range(900, 920), epoch=1)
    rows = [order.row_at(cursor) for cursor in range(190)]
    assert rows[:100] == as_released
    assert sorted(rows[100:120]) == list(range(900, 920)) != rows[100:120]
    assert sorted(rows[120:]) == [*range(100, 150), *range(900, 920)]
    assert max(rows[120:170]) >= 900


def test_the_journal_notes_each_engine_that_joins_or_leaves_once():
    world = World(config_of(engine={"replicas": 2}))
    for _ in range(2):
        world.handle(events.DrainRequested(0))
        world.drain()
    world.start()  # with the config's engines, as after an edit
    noted = [entry.changes for entry in world.entries if isinstance(entry, Steered)]
    assert noted == [[FleetChange(before=[0, 1], after=[1])], [FleetChange(before=[1], after=[0, 1])]]
