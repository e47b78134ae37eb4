"""Samples that have an error stay in their group, are counted, and end a run in which all have one."""

import pytest
from msgspec.structs import replace

from rollout_service import ResubmissionBudgetExceeded
from rollout_service.core.messages import RequestsRefused, Revision, Scored
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.summaries import batch_metrics
from rollout_service.protocol import Evaluate
from tests.support.world import World, config_of


def first_batch(rewards, **settings):
    world = World(config_of(groups=1, group_size=len(rewards), **settings), reward=lambda row, index: rewards[index])
    world.batch(0)
    [group_id] = world.journal.batches[0].groups
    return world, world.journal.queued[group_id][1]


@pytest.mark.parametrize(("lowest", "given"), [(0.5, 0), (-2.0, -2)])
def test_a_missing_score_is_0_or_the_groups_lowest_and_its_cause_is_counted(lowest, given):
    world, summary = first_batch([1.0, lowest, "broken", "hang"], advantage="none")
    assert summary.rewards == world.assembled[0].advantages == [1, lowest, given, given]
    assert summary.scores == {"math": (1 + lowest + 2 * given, 4)}
    metrics = batch_metrics(0, world.journal.batches[0].stats, kept=[summary], dropped=[])
    shares = {"episode_errors": 0.5, "episode_errors/exception": 0.25, "episode_errors/reward_timeout": 0.25}
    assert {name: value for name, value in metrics.items() if name.startswith("episode_errors")} == shares
    snapshot = world.run.snapshot()
    assert snapshot.rates.episode_errors == {"exception": 0.25, "reward_timeout": 0.25}
    assert snapshot.distributions.episode_errors.keys() == {"exception", "reward_timeout"}
    assert (snapshot.streak, snapshot.status.groups["failed"]) == (None, 0)


def test_the_share_is_of_the_samples_before_filtering_and_0_without_errors():
    world, clean = first_batch([1.0, 0.0])
    stats = world.journal.batches[0].stats
    rejected = replace(clean, rejected_for="all_wrong", errors={"timeout": 1})
    assert batch_metrics(0, stats, kept=[clean], dropped=[])["episode_errors"] == 0
    assert batch_metrics(0, stats, kept=[clean], dropped=[rejected])["episode_errors/timeout"] == 0.25


@pytest.mark.parametrize(
    ("weight", "so_far", "sibling", "expected"),
    [
        (2, 0, -1, -1),
        (2, 0.5, -1, -1),
        (2, 0.5, 0, 0.5),
        (2, -3, -1, -3),
        (-2, 0, 4, 4),
        (-2, 0, -4, 0),
        (2, 0, None, 0),
    ],
)
def test_only_the_missing_score_moves_and_only_to_a_penalty(weight, so_far, sibling, expected):
    base = Scored(0, 1.0, {"other": 1.0}, "stop", 1, 1, 0, "")
    broken = replace(
        base, attempt=1, reward=1 + weight * so_far, scores={"other": 1.0, "a": so_far}, missing={"a": weight}
    )
    whole = base if sibling is None else replace(base, scores={"a": sibling})
    group = OpenGroup(group_id=0, row=0, seeds=[0, 1], lineage=0, least_version=0, results={0: whole, 1: broken})
    group.lower_missing_scores()
    assert (broken.reward, broken.scores) == (1 + weight * expected, {"other": 1, "a": expected})
    assert group.revisions == ({} if expected == so_far else {1: Revision(broken.reward, {"a": expected})})


def test_an_evaluation_has_the_lowered_rewards():
    config = config_of(evaluations=[{"path": "held.txt", "samples": 2}])
    result = World(config, reward=lambda row, index: "broken" if index else -1.0).call(Evaluate)
    assert (result.rewards, result.mean_reward, result.failed) == ([[-1, -1]] * 3, -1, 0)


def test_broken_episodes_lack_further_scores_and_just_do_not_pass():
    class Further(World):
        def report(self, engine, *samples):
            for each in samples:
                if isinstance(each, Scored) and not each.error:
                    each.scores["tests"] = 1.0
            super().report(engine, *samples)

    filters = [{"function": "nonzero_std", "args": {"score": "tests"}}]
    rewards = ["mine.py:math"]
    config = config_of(rewards=rewards, filters=filters, evaluations=[{"path": "held.txt", "pass_score": "tests"}])
    world = Further(config, reward=lambda row, index: 1.0 if index else "broken")
    assert (len(world.batch(0)), world.journal.total("failed")) == (2, 0)
    assert world.call(Evaluate).pass_at_k == {1: 0}


@pytest.mark.parametrize("group_size", [1, 3])
def test_a_reward_that_hangs_on_every_sample_fails_the_group(group_size):
    config = config_of(groups=1, group_size=group_size, max_staleness=0)
    world = World(config, reward=lambda row, index: "hang" if row == 0 else float(index))
    assert world.batch(0) == [1]
    assert world.journal.counts["failed"] == {"reward": 1}
    assert "math did not return" in world.warnings[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"filters": [], "budget": {"max_failures_in_a_row": 5}},
        {"budget": {"max_failures_in_a_row": 5}},
        {"budget": {"max_resubmissions": 3}},
        {"filters": [], "epochs": 1},
    ],
)
def test_a_bug_that_breaks_every_episode_ends_the_run_with_its_traceback(settings):
    world = World(config_of(**settings), rows=20, reward=lambda row, index: "broken")
    for step in range(11):
        world.until(lambda step=step: world.failure or world.journal.filling > step)
        if not world.failure:
            world.update(step + 1)
    assert isinstance(world.failure, ResubmissionBudgetExceeded)
    assert "the agent raised KeyError\nline 7" in str(world.failure)
    snapshot = world.run.snapshot()
    assert (snapshot.status.groups["failed"], snapshot.set_aside) == (0, [])
    assert bool(world.journal.total("accepted")) == ("filters" in settings)
    assert (snapshot.streak.kind, snapshot.streak.cause) == ("failed", "the agent raised KeyError")


def test_one_clean_sample_resets_the_count():
    config = config_of(groups=1, max_staleness=0, filters=[], budget={"max_failures_in_a_row": 3})
    world = World(config, reward=lambda row, index: 0.0 if row % 3 == 2 and index else "broken")
    for step in range(12):
        assert world.batch(step) == [step]
        world.update(step + 1)
    assert (world.failure, world.run.snapshot().streak) == (None, None)


def test_refused_requests_add_up():
    world = World(config_of())
    world.report(0, RequestsRefused({"context": 2}), RequestsRefused({"context": 1, "tool": 1}))
    assert world.run.snapshot().distributions.refused_requests == {"context": 3, "tool": 1}
