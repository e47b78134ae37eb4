from tests.support.model_updates import check_lora


def test_each_token_has_the_log_prob_of_its_versions_adapter(engine, on_cluster, tmp_path):
    check_lora(engine, tmp_path)
