import pytest

from tests.support.families import FAMILIES
from tests.support.model_updates import check_family

ENGINE = {"kind": "transformers"}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_of_sending_weights_gives_their_log_probs(family, on_cluster, tmp_path):
    check_family(family, ENGINE, tmp_path)
