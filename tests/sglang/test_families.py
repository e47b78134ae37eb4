import pytest

from tests.support.families import FAMILIES
from tests.support.model_updates import check_family


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_of_sending_weights_gives_their_log_probs(family, engine, tmp_path):
    check_family(family, engine, tmp_path)
