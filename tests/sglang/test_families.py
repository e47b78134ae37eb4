import pytest

from tests.support.families import FAMILIES
from tests.support.model_updates import check_family

NEED_GPU_KERNELS = {"qwen3_next", "qwen3_5", "gpt_oss"}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - NEED_GPU_KERNELS))
def test_each_way_of_sending_weights_gives_their_log_probs(family, engine, on_cluster, tmp_path):
    check_family(family, engine | {"max_restarts": 0}, tmp_path)
