import json

import pytest

from rollout_service import ConfigError, wire
from rollout_service.rewards.filter_chain import AdvantageJob
from rollout_service.usercode.job import JobError
from tests.support.histories import group_of
from tests.support.world import config_of

CODE = """
import numpy as np, math
def evaluated(group, code):
    return eval(code)
async def later(group, code):
    return eval(code)
"""


@pytest.fixture
def job_of(tmp_path):
    (tmp_path / "advantages.py").write_text(CODE)

    def job_of(name, **args):
        job = AdvantageJob(config_of(advantage={"function": f"{tmp_path}/advantages.py:{name}", "args": args}))
        group, _ = group_of(0, version=0, rewards=[1.0, 4.0], turn_spans=lambda index: [(0, 0, 1), (0, 2, 3)] * index)
        return lambda: job(b"", wire.encode(group))

    return job_of


async def test_it_may_be_async_and_give_an_array(job_of):
    code = "np.array([sample.reward for sample in group.samples], np.float32) / 2"
    assert job_of("evaluated", code=code)() == await job_of("later", code=code)() == [0.5, 2]
    assert json.dumps(job_of("evaluated", code="(np.int64(1), np.float32(2))")()) == "[1.0, 2.0]"


@pytest.mark.parametrize(
    "code", ["None", "1.0", "[1]", "[1, math.nan]", "[1, 1e39]", "[1, '2']", "[[1], [[2]]]", "[[math.inf], 1]"]
)
def test_anything_but_a_finite_number_for_each_sample_is_named(job_of, code):
    with pytest.raises(JobError, match=r"returned .*, where 2 finite numbers are expected"):
        job_of("evaluated", code=code)()


def test_any_sample_may_get_a_value_for_each_turn(job_of):
    assert job_of("evaluated", code="[np.arange(each.turns) for each in group.samples]")() == [[0], [0, 1]]
    assert json.dumps(job_of("evaluated", code="[5, (np.float32(1), -1)]")()) == "[5.0, [1.0, -1.0]]"
    with pytest.raises(JobError, match="returned 3 values for sample 1, whose `turns` is 2"):
        job_of("evaluated", code="[1, [1, 2, 3]]")()


def test_a_function_that_cannot_be_called_is_refused_at_the_start(job_of):
    with pytest.raises(ConfigError, match=r"^advantage: .*code"):
        job_of("evaluated")
