import pytest

from tests.support.model_updates import check_family


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_every_form_of_update_reaches_the_model(family, engine, on_cluster, tmp_path):
    check_family(family, engine, tmp_path)
