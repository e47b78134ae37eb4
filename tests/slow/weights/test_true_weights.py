"""A whole service on the `transformers` engine gives the log-probs of the weights that each version names."""

import shutil

import pytest

import rollout_service
from rollout_service import ConfigError, WeightsNeeded, WeightsRefused
from tests.support import families
from tests.support.live_updates import kill_the_engine
from tests.support.model_updates import TEMPERATURE, serving, settings_for

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.mark.parametrize(("family", "micro_batches"), [("llama", 1), ("qwen3_next", 4)])
def test_the_readmes_loop_gets_the_sampled_log_probs(family, micro_batches, tmp_path):
    with serving(tmp_path, families.published(family, tmp_path / "start"), {}) as run:
        batch = run.client.batch(0)
    shared = list(batch.micro_batches(max_tokens=32768, share_prefixes=True))
    parts = list(batch.micro_batches(max_tokens=32768))
    assert len(parts) == len(shared) == micro_batches
    for tensors in shared:
        assert (rollout_service.token_logprobs(run.models[0], tensors) - tensors["logprobs"]).abs().max() < 1e-4
    for tensors in parts:
        ids = tensors["input_ids"]
        logits = run.models[0](ids, position_ids=tensors["position_ids"], use_cache=False).logits / TEMPERATURE
        logprobs = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        assert (logprobs - tensors["logprobs"][:, 1:])[tensors["loss_mask"][:, 1:]].abs().max() < 1e-4


def test_an_overwritten_start_another_base_and_another_template_change_no_version(checkpoints, tmp_path):
    start = shutil.copytree(checkpoints[0], tmp_path / "start")
    engine = {"lora": {"max_rank": 4}}
    with serving(tmp_path, start, engine) as run:
        run.models[0] = families.trained(checkpoints[0], 0)
        run.check()
        run.client.pause()
        run.client.rewind(0, families.with_adapter(families.trained(start, 0), 0, init_lora_weights=True))
        shutil.copyfile(checkpoints[1] / "model.safetensors", start / "model.safetensors")
        kill_the_engine()
        run.client.resume()
        with pytest.raises(WeightsNeeded, match="have been changed since the run began"):
            run.client.batch(0)
        run.client.rewind(0, checkpoints[0])
        run.check()

        run.send(families.trained(checkpoints[2], 0), checkpoints[2])
        with pytest.raises(WeightsRefused, match="frozen base is not"):
            run.send(families.with_adapter(families.trained(checkpoints[0], 0), 1))
        run.send(families.with_adapter(families.trained(checkpoints[2], 0), 1))
        run.check()

    shutil.copyfile(checkpoints[0] / "model.safetensors", start / "model.safetensors")
    (start / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ConfigError, match="a change of the chat template"):
        rollout_service.launch(settings_for(tmp_path, start, engine))
