"""A plain `vllm serve`, which has neither our plugin nor our choice of log-probs."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import rollout_service
from rollout_service import WeightsRefused
from rollout_service.core.messages import Weights
from rollout_service.engines.errors import EngineUnusable, Refusal
from rollout_service.engines.vllm.command import _ON_A_CPU
from rollout_service.usercode import lifeline
from tests.support import tiny
from tests.support.contract import PROMPT, running
from tests.support.services import eventually, free_port, settings_in

TOLERANCE = 1e-4
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": "",
}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its files ask for a sampling that the server takes as its default."""
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
    defaults = {"do_sample": True, "temperature": 0.1, "top_k": 2, "min_p": 0.9, "repetition_penalty": 2.0}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    return model


@pytest.fixture(scope="module")
def attached(engine, model):
    port = free_port()
    words = [os.environ["ROLLOUT_VLLM_PYTHON"], "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    for name, value in ({"host": "127.0.0.1", "port": port, "dtype": "float32"} | _ON_A_CPU).items():
        words += [f"--{name}"] if value is True else [f"--{name}", json.dumps(value).strip('"')]
    log = model.with_name("server.log")
    with log.open("w") as output:
        server = lifeline.spawn(words, os.environ | VARIABLES, stdout=output, stderr=subprocess.STDOUT)

    def is_up():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    try:
        eventually(is_up, seconds=400, every=0.5)
        yield {"kind": "vllm", "urls": [f"http://127.0.0.1:{port}"]}
    finally:
        lifeline.kill(server)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": {"temperature": 0.7}}, "ignore sampling.temperature 0.7. Start it with --logprobs-mode proc"),
        ({"sampling": {"temperature": 0.7, "top_p": 0.9}}, "python -m rollout_vllm"),
        ({"evaluations": [{"name": "e", "path": "e.jsonl", "sampling": {"temperature": 0.5}}]}, "temperature 0.5"),
        ({"sampling": {"stop": list("abcde")}}, "VLLM_MAX_STOP_STRINGS"),
    ],
)
async def test_a_sampling_that_it_would_get_wrong_is_refused(attached, model, tmp_path, settings, words):
    with pytest.raises(EngineUnusable, match=words):
        async with running(model, attached, tmp_path, **settings):
            pass


async def test_the_servers_sampling_defaults_do_not_count(attached, model, tmp_path):
    async with running(model, attached, tmp_path) as rig:
        await rig.load(model)
        response = await rig.sample(max_new_tokens=100)
    assert response.logprobs == pytest.approx(tiny.recomputed(0, PROMPT, response.ids), abs=TOLERANCE)
    assert np.mean(response.logprobs) < -5  # the two likeliest tokens have about -4


async def test_a_new_worker_mends_a_server_that_a_load_left_halfway(attached, model, checkpoints, tmp_path):
    """The first file has one of the three tensors that vLLM fuses, and the second cannot be read."""
    broken = shutil.copytree(checkpoints[2], tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    (broken / "model.safetensors").unlink()
    save_file({name: tensor for name, tensor in tensors.items() if "q_proj" in name}, broken / "a.safetensors")
    (broken / "b.safetensors").write_text("cut off")
    async with running(model, attached, tmp_path) as rig:
        with pytest.raises(Refusal):
            await rig.load(broken)
    async with running(model, attached, tmp_path) as rig:
        assert rig.info.loaded_weights is None
        await rig.load(checkpoints[1])
        response = await rig.sample()
    assert response.logprobs == pytest.approx(tiny.recomputed(1, PROMPT, response.ids), abs=TOLERANCE)


async def test_an_observed_server_gives_versions_by_the_trainers_labels(attached, model, checkpoints, tmp_path):
    async with running(model, attached | {"observe_only": True}, tmp_path) as rig:
        trainer = rig.engine.api
        await trainer.control("pause?mode=keep")
        await trainer.control("collective_rpc", method="reload_weights", kwargs={"weights_path": str(checkpoints[3])})
        await trainer.control("update_weight_version", new_version="step-7")
        await trainer.control("resume")
        await rig.engine.load(Weights(7, 0, "label", fingerprint="step-7"))
        response = await rig.sample()
    assert set(response.versions) == {7}
    assert response.logprobs == pytest.approx(tiny.recomputed(3, PROMPT, response.ids), abs=TOLERANCE)


def test_a_run_truncates_takes_folders_and_is_its_own_teacher(attached, model, checkpoints, on_cluster, tmp_path):
    settings = settings_in(
        tmp_path,
        model,
        engine=attached,
        sampling={"top_k": 5, "top_p": 0.9},
        teachers=[{"name": "same", "urls": attached["urls"]}],
        batch={"groups": 2, "group_size": 2, "max_staleness": 0},
        filters=[],
    )
    with rollout_service.launch(settings) as client:
        first = client.batch(0).samples
        with pytest.raises(WeightsRefused, match="python -m rollout_vllm"):
            client.update_weights(tiny.make_model(1), version=1)
        client.update_weights(checkpoints[1], version=1)
        second = client.batch(1).samples
    for seed, samples in enumerate([first, second]):
        for sample in samples:
            expected = tiny.recomputed(seed, sample.prompt_ids, sample.response_ids)
            assert sample.logprobs == pytest.approx(expected, abs=TOLERANCE)
            assert sample.sequences[0].per_token["same_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
