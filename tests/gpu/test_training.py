"""`selftest` and the reference trainer on CUDA, in bfloat16."""

import json
import re
import subprocess
import sys

import pytest

import rollout_service
from rollout_service.cli.selftest.trial import save_tiny_model
from rollout_service.trainers import grpo
from tests.support.loopback_torchrun import torchrun


@pytest.fixture
def config(tmp_path):
    """The reward is for a response that begins with a letter, as a quarter do at first."""
    save_tiny_model(tmp_path / "model")
    rows = [json.dumps({"prompt": f"Say a word, {number}:"}) for number in range(64)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    prompts = {"path": "prompts.jsonl", "chat": False}
    settings = {
        "model": str(tmp_path / "model"),
        "engine": {"kind": "transformers"},
        "prompts": [prompts],
        "evaluations": [prompts | {"name": "all", "samples": 4}],
        "sampling": {"max_new_tokens": 4},
        "rewards": [{"function": "regex", "args": {"pattern": "^[a-zA-Z]"}}],
        "batch": {"groups": 8, "group_size": 8, "max_staleness": 0},
        "run_dir": str(tmp_path / "run"),
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    return tmp_path / "config.yaml"


def flags_for(config):
    return ["--model", str(config.with_name("model")), "--device", "cuda", "--steps", "10"]


def check_learning(printed):
    print(printed)
    rewards = [float(each) for each in re.findall(r"held-out reward ([\d.]+)", printed)]
    gaps = [float(each) for each in re.findall(r"log-prob gap ([\d.]+)", printed)]
    assert rewards[-1] > rewards[0] + 0.3
    assert len(gaps) == 10
    assert max(gaps) < 0.08  # bfloat16's rounding, so the engine had each step's weights


def test_selftest_passes_and_sees_memory_freed():
    command = [sys.executable, "-m", "rollout_service.cli", "selftest", "engine.kind=transformers"]
    done = subprocess.run([*command, "engine.lora.max_rank=8"], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    assert re.search(r"ok +memory release: \d+ of \d+ MiB freed", done.stdout)


@pytest.mark.parametrize("flags", ["", "--lora-rank 8 --tensors --gradient-checkpointing"])
def test_one_process_learns(flags, config):
    command = [sys.executable, "-m", grpo.__name__, config, *flags_for(config), *flags.split()]
    check_learning(subprocess.check_output(command, text=True))


@pytest.mark.parametrize("flags", ["--tensors", "--lora-rank 8 --gradient-checkpointing"])
def test_two_fsdp_ranks_learn_across_a_resume(flags, config, tmp_path):
    with rollout_service.launch(config, "engine.lora.max_rank=8") as rollouts:
        words = ["--connect", rollouts.url, "--output", tmp_path / "output", *flags_for(config), *flags.split()]
        first = torchrun(2, "-m", "tests.gpu.one_gpu", *words, "--steps", 5)
        check_learning(first + torchrun(2, "-m", "tests.gpu.one_gpu", *words))
