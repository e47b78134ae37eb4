import pytest
from msgspec.structs import replace

from rollout_service import ConfigError
from rollout_service.core.messages import EpisodeError, Scored
from rollout_service.protocol import Evaluate
from tests.support.world import Rows, World, config_of


class Penalized(World):
    """The script's reward becomes the score `math`, unless it is negative, and a penalty comes on top."""

    def report(self, engine, *samples):
        super().report(engine, *(self.penalized(each) if isinstance(each, Scored) else each for each in samples))

    def penalized(self, sample):
        scores = {"length": -0.25} | ({"math": sample.reward} if sample.reward >= 0 else {})
        return replace(sample, reward=sample.reward - 0.25, scores=scores)


def world_with(pass_score, **script):
    config = config_of(evaluations=[{"path": "held.txt", "samples": 2, "pass_score": pass_score}], filters=[])
    return Penalized(config, **script)


@pytest.mark.parametrize(("pass_score", "rates"), [(None, {1: 0, 2: 0}), ("math", {1: 0.5, 2: 1})])
def test_pass_at_k_tests_the_named_score(pass_score, rates):
    world = world_with(pass_score)
    result = world.call(Evaluate)
    assert (result.pass_at_k, result.mean_reward, world.warnings) == (rates, 0.25, [])
    assert world.run.snapshot().status.evaluations == [replace(result, rewards=[], prompt_ids=[])]


def test_a_name_that_no_score_has_gives_no_pass_at_k():
    world = world_with("maths")
    with pytest.raises(ConfigError, match=r"pass_score 'maths'.*The scores are length, math") as raised:
        world.call(Evaluate)
    assert world.warnings == [str(raised.value)]
    assert [(each.pass_at_k, each.mean_reward) for each in world.run.snapshot().status.evaluations] == [({}, 0.25)]


def test_samples_that_lack_the_score_do_not_pass_and_are_counted():
    world = world_with("math", reward=lambda row, index: 1.0 if index else -1.0)
    assert world.call(Evaluate).pass_at_k == {1: 0.5, 2: 1}
    assert "which 3 of its 6 samples lack" in world.warnings[0]


def test_rewards_are_in_the_sets_order_with_their_prompts_ids():
    config = config_of(evaluations=[{"path": "held.txt", "samples": 2}], filters=[])
    world = World(
        config, reward=lambda row, index: "error" if row == 1 else row + index / 2, seconds=lambda row, _: 5 / (1 + row)
    )
    result = world.call(Evaluate)
    assert (result.prompt_ids, result.rewards, result.failed) == (["rows:0", "rows:2"], [[0, 0.5], [2, 2.5]], 1)


@pytest.mark.parametrize(("other", "mean"), [(1.0, 0.25), (-2.0, -13 / 8)])
def test_prompts_that_fail_or_are_skipped_count_and_never_help(other, mean):
    class TwoTooLong(World):
        held_out = Rows(4, unusable=[0, 3])

    config = config_of(evaluations=[{"path": "held.txt", "samples": 2}], filters=[])
    world = TwoTooLong(config, reward=lambda row, index: "error" if row == 1 else [1.0, other][index])
    result = world.call(Evaluate)
    assert (result.prompts, result.failed, result.skipped, result.mean_reward) == (1, 1, 2, mean)
    assert result.pass_at_k == {1: 0.25 if other == 1 else 0.125, 2: 0.25}


def test_samples_that_time_out_do_not_pass_and_are_counted_beside_the_figure():
    class TimesOut(World):
        def report(self, engine, *samples):
            error = EpisodeError("timeout", "the agent took too long")
            timed = (replace(each, error=error) if getattr(each, "reward", 1) == 0 else each for each in samples)
            super().report(engine, *timed)

    config = config_of(evaluations=[{"path": "held.txt", "samples": 1}], filters=[])
    result = TimesOut(config, reward=lambda row, _: float(row == 0)).call(Evaluate)
    assert (result.prompts, result.failed, result.episode_errors, result.pass_at_k) == (3, 0, 2, {1: 1 / 3})
