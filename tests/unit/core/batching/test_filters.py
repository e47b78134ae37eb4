import numpy as np
import pytest

from rollout_service import InvalidRequest, Verdict, filters
from rollout_service.config.functions import FunctionConfig
from rollout_service.core.batching.advantages import advantages
from rollout_service.core.batching.filters import GroupScores, reason_of
from rollout_service.core.messages import Scored
from rollout_service.journal.shards import balanced, check_divisible


def group_of(rewards, raw=None, finish=None):
    columns = rewards, raw or rewards, advantages(rewards, "normalized"), finish or ["stop"] * len(rewards)
    samples = [Scored(0, r, {"raw": s}, f, 1, 1, 0, "", advantage=a) for r, s, a, f in zip(*columns, strict=True)]
    return GroupScores(samples)


def test_a_length_penalty_does_not_fool_a_filter_on_the_raw_score():
    group = group_of([0, -0.1, -0.2, -0.3], raw=[0, 0, 0, 0])
    assert filters.nonzero_std(group) is True
    assert filters.nonzero_std(group, score="raw") is False


@pytest.mark.parametrize("rewards", [[0.1 + 0.2, 0.3], [0.7] * 7, [float(np.float32(0.1)), 0.1], [1e9 + 1e-7, 1e9]])
def test_rounding_is_no_spread(rewards):
    assert filters.nonzero_std(group_of(rewards)) is False
    assert filters.zero_advantage(group_of(rewards)) is False


def test_a_small_real_difference_is_spread():
    assert filters.nonzero_std(group_of([0.5, 0.5001])) is True


def test_the_band_and_the_cap_give_reasons():
    assert filters.pass_rate(group_of([1, 0, 0, 0]), low=0.3) == Verdict(False, "too_hard")
    assert filters.pass_rate(group_of([1, 1, 1, 0]), high=0.7) == Verdict(False, "too_easy")
    assert filters.pass_rate(group_of([1, 0, 0, 0]), low=0.25, high=0.25)
    assert filters.max_truncated(group_of([1, 0], finish=["length"] * 2)) == Verdict(False, "truncated")
    assert filters.max_truncated(group_of([1, 0], finish=["length", "stop"]))


def test_a_users_answer_must_be_a_bool_or_a_verdict():
    entry = FunctionConfig(function="mine.py:picky")
    group = group_of([0, 1])
    answers = (True, np.False_, Verdict(False, "rude"))
    assert [reason_of(answer, entry, group) for answer in answers] == [None, "picky", "rude"]
    for answer in (None, "no"):
        with pytest.raises(TypeError, match="a bool or a Verdict"):
            reason_of(answer, entry, group)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("normalized", [1.5, -0.5, -0.5, -0.5]),
        ("mean", [0.75, -0.25, -0.25, -0.25]),
        ("leave_one_out", [1, -1 / 3, -1 / 3, -1 / 3]),
        ("none", [1, 0, 0, 0]),
    ],
)
def test_advantages(kind, expected):
    assert advantages([1, 0, 0, 0], kind) == pytest.approx(expected, abs=1e-5)
    assert advantages([0.7], kind) == [0.7]


def test_shards_have_equal_counts_and_spare_the_rank_with_a_long_sample():
    lengths = [1000, *range(100, 123)]
    parts = balanced(lengths, 4, at_most=len(lengths) // 4)
    assert sorted(sample for part in parts for sample in part) == list(range(24))
    assert [len(part) for part in parts] == [6] * 4
    assert parts[0] == [0, 1, 2, 3, 4, 5]
    others = [sum(lengths[sample] for sample in part) for part in parts[1:]]
    assert max(others) - min(others) <= 2


def test_sizes_that_do_not_divide_are_refused_with_some_that_do():
    check_divisible(6, 2, 4)
    with pytest.raises(InvalidRequest, match=r"world_size 3 or 6, or batch.groups 4 or 8"):
        check_divisible(6, 3, 4)
