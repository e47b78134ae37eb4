import pytest

from tests.support.model_updates import check_fsdp, check_lora

pytestmark = pytest.mark.usefixtures("on_cluster")

ENGINE = {"kind": "transformers"}


def test_a_moe_model_is_sent_from_two_fsdp_ranks(tmp_path):
    check_fsdp(ENGINE, tmp_path)


def test_each_token_has_the_log_prob_of_its_versions_adapter(tmp_path):
    check_lora(ENGINE, tmp_path)
