import pytest

from rollout_service.rewards.forms.form import scores_in
from rollout_service.usercode.job import JobError

LIMITS = [
    (lambda size: {f"s{number}": 0 for number in range(size - 1)}, 1024, "1,025 scores and notes"),
    (lambda size: {"s" * size: 0}, 256, "a name of 257 characters"),
    (lambda size: {"one": "a", "other": "a" * (size - 1)}, 2**20, "notes of 1,048,577 characters"),
]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("further", "limit", "message"), LIMITS)
def test_a_result_is_kept_whole_up_to_each_limit_and_refused_beyond(further, limit, message, strict):
    assert scores_in(further(limit) | {"reward": 1}, strict=strict) == further(limit) | {"reward": 1}
    with pytest.raises(JobError, match=f"{message}, where the limit is {limit:,}"):
        scores_in(further(limit + 1) | {"reward": 1}, strict=strict)
