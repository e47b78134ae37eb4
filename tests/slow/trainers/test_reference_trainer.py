"""The reference trainer as users start it: alone and under torchrun, with whole weights and with LoRA."""

import re
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rollout_service import ConfigError, WeightsRefused
from rollout_service.config.loading import load_config
from rollout_service.trainers import grpo
from rollout_service.trainers.grpo.ranks import Ranks
from rollout_service.trainers.grpo.train import ReferenceTrainer, _settings, last_checkpoint, parse_options
from tests.support.loopback_torchrun import torchrun
from tests.support.services import settings_in, title_of

pytestmark = pytest.mark.usefixtures("on_cluster")
ALONE = Ranks(0, 1, torch.device("cpu"))
ON_POLICY = {"max_staleness": 0}
EMBEDDED = {"kind": "transformers"}


def steps_in(printed):
    """With no staleness, a gap of 0 shows that the engine had the trainer's very weights."""
    lines = re.findall(r"^step (\d+):.* gap ([\d.]+), update [\d.]+ s$", printed, re.MULTILINE)
    assert all(float(gap) <= 1e-4 for _, gap in lines), printed
    return [int(step) for step, _ in lines]


def trainer_of(client, model, folder, *flags):
    words = ["--connect", client.url, "--model", model, "--evaluate-every", 0, "--lr", 1e-3, *flags]
    return ReferenceTrainer(client, parse_options(list(map(str, words))), ALONE, folder=folder)


def test_the_configs_model_and_temperature_are_kept_unless_a_flag_replaces_them(tiny_model, checkpoints, tmp_path):
    settings_in(tmp_path, tiny_model, sampling={"temperature": 0.7})

    def launched(*flags):
        options = parse_options([str(tmp_path / "config.yaml"), *map(str, flags)])
        config = load_config(options.config[0], _settings(options))
        return options.model, config.model, config.sampling.temperature

    assert launched() == (str(tiny_model), str(tiny_model), 0.7)
    assert launched("--model", checkpoints[1], "--temperature", 0.5) == (str(checkpoints[1]), str(checkpoints[1]), 0.5)


def test_two_ranks_launch_a_service_and_one_process_resumes_their_lora_run(tiny_model, tmp_path):
    held_out = {"path": str(tmp_path / "train.jsonl"), "name": "held_out", "limit": 2}
    settings_in(tmp_path, tiny_model, batch=ON_POLICY, evaluations=[held_out], sampling={"temperature": 0.7})
    output = tmp_path / "output"
    command = ["-m", grpo.__name__, tmp_path / "config.yaml", "--output", output]
    command += ["--lora-rank", 4, "--lr", 1e-2, "--max-tokens", 32]
    printed = torchrun(2, *command, "--steps", 2)
    assert steps_in(printed) == [0, 1]
    assert re.findall(r"version (\d): held-out", printed) == ["0", "2"]
    adapter = load_file(output / "model/adapter_model.safetensors")
    assert all("lora_" in name and tensor.any() for name, tensor in adapter.items())

    again = [sys.executable, *map(str, command), "--steps", "4", "--tensors"]
    assert steps_in(subprocess.check_output(again, text=True)) == [2, 3]
    assert [folder.name for folder in (output / "checkpoints").iterdir()] == ["4"]


def test_ranks_send_tensors_to_a_running_service_and_rewind_it_to_their_checkpoint(
    service_of, tiny_model, checkpoints, tmp_path, capsys
):
    output = tmp_path / "output"
    with service_of(engine=EMBEDDED, batch=ON_POLICY) as service, service.connect() as client:
        with pytest.raises(WeightsRefused, match="these weights are not its own"):
            trainer_of(client, checkpoints[1], tmp_path / "another").train()

        first = trainer_of(client, tiny_model, output, "--output", output, "--steps", 2)
        first.train()
        assert steps_in(capsys.readouterr().out) == [0, 1]

        # The optimizer comes back too.
        resumed = trainer_of(client, tiny_model, output, "--output", output, "--steps", 4, "--tensors")
        assert resumed._resume() == 2
        torch.testing.assert_close(resumed._optimizer.state_dict()["state"], first._optimizer.state_dict()["state"])

        # Its engine is lost, and the tensors with it.
        shutil.copytree(output / "checkpoints/2", tmp_path / "kept")
        fetch = resumed._fetch

        def fetch_without_the_engine(step):
            if step == 3:
                client.pause()
                client.rewind(3, resumed._model)  # so that no batch is ready
                ours = psutil.Process().children(recursive=True)
                [engine] = [each for each in ours if "rollout_service.engines.embedded" in title_of(each).split()[:4]]
                engine.kill()
                client.resume()
            return fetch(step)

        resumed._fetch = fetch_without_the_engine
        resumed.train()
        printed = capsys.readouterr().out
        assert (steps_in(printed), "have lost version 3" in printed) == ([2, 3], True)

        # As if it had died while it wrote its last checkpoint.
        (output / "checkpoints/4/.metadata").unlink()
        shutil.copytree(tmp_path / "kept", output / "checkpoints/2")
        assert last_checkpoint(output / "checkpoints") == 2

        with pytest.raises(ConfigError, match="The service is at step 4"):
            trainer_of(client, tiny_model, tmp_path / "other").train()

        flags = ["--model", tiny_model, "--output", output, "--evaluate-every", 0, "--lr", 1e-3, "--max-tokens", 32]
        printed = torchrun(2, "-m", grpo.__name__, "--connect", service.url, *flags, "--steps", 5, "--tensors")
        assert steps_in(printed) == [2, 3, 4]
        assert client.status().version == 5
