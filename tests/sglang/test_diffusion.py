"""SGLang's real diffusion server, with a tiny random pipeline."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import rollout_service
from tests.support.contract import start_server
from tests.support.services import settings_in

STEPS, NOISE = 4, 0.7
ENGINE_ARGS = {
    "model_id": "stable-diffusion-3-medium",
    "dit_precision": "fp32",
    "text_encoder_precisions": ["fp32"] * 3,
}


def with_diffusers(*arguments):
    script = Path(__file__).parents[1] / "support/tiny_diffusion.py"
    return subprocess.check_output([os.environ["ROLLOUT_SGLANG_PYTHON"], script, *map(str, arguments)], text=True)


@pytest.fixture(scope="module")
def pipelines(sglang_version, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("pipeline") for _ in range(2)]
    with_diffusers("save", *folders)
    return folders


def launch(folder, model, group_size, **engine):
    sampling = {"width": 32, "height": 32, "num_inference_steps": STEPS, "guidance_scale": 1.0}
    settings = settings_in(
        folder,
        model,
        rows=["a red cube", "a blue ball", "two cats"],
        engine={"kind": "sglang_diffusion", **engine},
        sampling={"args": sampling | {"rollout_noise_level": NOISE}},
        rewards=["jpeg_compressibility"],
        batch={"groups": 2, "group_size": group_size, "max_staleness": 0},
    )
    return rollout_service.launch(settings)


def test_groups_of_one_are_delivered_from_an_attached_server(pipelines, tmp_path, monkeypatch):
    settings = {"kind": "sglang_diffusion", "args": ENGINE_ARGS}
    server = start_server(pipelines[0], settings, tmp_path / "server.log")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", server.keys.admin)
    try:
        with launch(tmp_path, pipelines[0], group_size=1, urls=[server.url]) as client:
            batch = client.batch(0)
    finally:
        server.kill()
    assert (batch.stats["acceptance_rate"], [len(group.samples) for group in batch.groups]) == (1, [1, 1])
    assert all(sample.advantage == sample.reward < 0 for sample in batch.samples)


def test_groups_of_four_have_the_log_probs_of_their_own_version(pipelines, tmp_path):
    shutil.copytree(pipelines[1] / "transformer", tmp_path / "trained/transformer")
    with launch(tmp_path, pipelines[0], group_size=4, args=ENGINE_ARGS) as client:
        before = client.batch(0)
        with pytest.raises(rollout_service.WeightsRefused):
            client.update_weights(tmp_path / "run", version=1)
        client.update_weights(tmp_path / "trained", version=1)
        after = client.batch(1)
    samples = before.samples + after.samples
    assert len({sample.seed for sample in samples}) == len({s.tensors["image"].tobytes() for s in samples}) == 16
    assert [set(sample.versions.tolist()) for sample in samples] == [{0}] * 8 + [{1}] * 8
    assert (samples[0].tensors["image"].shape, len(samples[0].tensors["latents"])) == ((3, 32, 32), STEPS + 1)
    torch.save([before.to_torch(), after.to_torch()], tmp_path / "batches.pt")
    recomputed = np.array(json.loads(with_diffusers("recompute", tmp_path / "batches.pt", NOISE, *pipelines)))
    sampled = np.array([[sample.logprobs for sample in batch.samples] for batch in (before, after)])
    gaps = abs(recomputed - sampled).max(axis=(2, 3))  # by pipeline and batch
    assert gaps.diagonal().max() < 1e-4 < 1e-2 < np.fliplr(gaps).diagonal().min()
