import pytest

from tests.support.model_updates import check_fsdp, check_lora

pytestmark = pytest.mark.usefixtures("on_cluster")


def test_a_moe_model_is_sent_from_two_fsdp_ranks(engine, tmp_path):
    check_fsdp(engine, tmp_path)


def test_each_token_has_the_log_prob_of_its_versions_adapter(engine, tmp_path):
    check_lora(engine, tmp_path)
