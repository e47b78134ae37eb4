"""Weight updates by the real NCCL."""

import subprocess
import sys

import pytest

from rollout_service import WeightsRefused
from rollout_service.weights.send import sender
from tests.gpu.one_gpu import as_another_host, setup_on_another_gpu
from tests.support import families
from tests.support.live_updates import kill_the_engine
from tests.support.model_updates import check_lora, serving

ENGINE = {"kind": "transformers", "dtype": "float32"}


def on_the_gpu(model):
    return {name: tensor.cuda() for name, tensor in model.named_parameters()}


@pytest.mark.parametrize(
    ("conduct", "outcomes"),
    [("never_joins", ["refused"]), ("stalls", ["done", "refused"]), ("dies", ["done", "refused"])],
)
def test_a_broadcast_that_cannot_end_is_refused_and_a_new_group_works(conduct, outcomes):
    printed = subprocess.check_output([sys.executable, "-m", "tests.gpu.member", conduct], text=True, timeout=150)
    assert printed.split() == [*outcomes, "done"]


def test_a_gpu_that_the_engine_shares_is_refused_and_cpu_tensors_still_go(tmp_path):
    start = families.published("llama", tmp_path / "start")
    with serving(tmp_path, start, ENGINE) as run:
        model = families.trained(start, 1)
        with pytest.raises(WeightsRefused, match="the trainer and engine 0 share a GPU"):
            run.send(model, on_the_gpu(model))
        run.client.update_weights(model, version=1)
        run.models[1] = model
        run.check()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "gemma3", "gpt_oss"])
def test_each_token_has_the_log_prob_of_the_weights_that_nccl_brought(family, tmp_path, monkeypatch):
    start = families.published(family, tmp_path / "start")
    with serving(tmp_path, start, ENGINE) as run:
        monkeypatch.setenv("NCCL_HOSTID", as_another_host()["NCCL_HOSTID"])  # the engine has the last one
        monkeypatch.setattr(sender, "nccl_setup", setup_on_another_gpu)
        run.check()
        run.client.update_weights(on_the_gpu(run.models[0]), version=0)  # the GPU's checksums are the files'
        for version in (1, 2, 3):
            if version == 3:
                run.client.batch(2)
                kill_the_engine()
            model = families.trained(start, version)
            run.send(model, on_the_gpu(model))
            run.check()


def test_each_token_has_the_log_prob_of_its_versions_adapter(tmp_path):
    check_lora(ENGINE, tmp_path)
