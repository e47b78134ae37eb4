import pytest

from rollout_service import WeightsRefused
from rollout_service.weights.send import buckets
from tests.support import families
from tests.support.model_updates import check_lora, serving


def test_each_token_has_the_log_prob_of_its_versions_adapter(engine, on_cluster, tmp_path):
    check_lora(engine, tmp_path)


def test_tensors_that_broke_off_do_not_count_towards_the_next_update(engine, on_cluster, tmp_path, monkeypatch):
    """With LoRA, vLLM takes full weights layer by layer, and counts each layer's tensors to know when it is whole."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
    start = families.published("llama", tmp_path / "start")
    with serving(tmp_path, start, engine | {"lora": {"max_rank": 8}}) as run:
        run.client.batch(0)
        without_keys = (pair for pair in families.trained(start, 1).named_parameters() if "k_proj" not in pair[0])
        with pytest.raises(WeightsRefused, match="lacks 2"):
            run.client.update_weights(without_keys, version=1)
        run.models[1] = families.trained(start, 2)
        run.client.update_weights(run.models[1], version=1)
        run.check()
