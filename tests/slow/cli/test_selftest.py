"""`selftest` on a sound engine, and on engines that are broken in each of the ways that it looks for."""

import json
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from rollout_service.cli.selftest.command import selftest
from tests.support import families, sabotaged_engine
from tests.support.services import BIN

UPDATES = ("folder update", "update while released", "tensor update")


def outcomes_in(output):
    """By check: its outcome, and all that is said of it."""
    found = re.findall(r"^(ok|FAIL|skip) +([\w -]+?)(?: \(\d+ s\))?: (.*(?:\n +.*|\n(?=\n +))*)", output, re.MULTILINE)
    return {name: f"{outcome}: {text}" for outcome, name, text in found}


@pytest.fixture
def sabotaged(on_cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # for the logs that are kept
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def sabotaged(*faults, overrides=()):
        python = sabotaged_engine.interpreter(tmp_path, *faults)
        code = selftest(None, [f"engine.python={python}", "engine.gpus_per_replica=0", *overrides])
        output = capsys.readouterr().out
        print(output)
        outcomes = outcomes_in(output)
        assert code == 1
        assert all("Way out: " in text for text in outcomes.values() if text.startswith("FAIL"))
        return outcomes

    return sabotaged


def test_it_passes_with_a_users_config_and_leaves_all_else_alone(tmp_path):
    model = families.published("qwen3_moe", tmp_path / "model")
    files = {file: file.read_bytes() for file in model.iterdir()}
    (tmp_path / "temporary").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = {
            "model": "model",
            "engine": {"dtype": "bfloat16", "lora": {"max_rank": 8}},
            "sampling": {"temperature": 0.9, "max_new_tokens": 100_000},
            "prompts": ["missing.jsonl"],
            "rewards": ["missing.py:score"],
            "http": {"port": taken.getsockname()[1]},
            "run_dir": "run",
        }
        (tmp_path / "config.yaml").write_text(json.dumps(settings))
        variables = os.environ | {"TMPDIR": str(tmp_path / "temporary"), "ROLLOUT_SERVICE_TOKEN": "a-secret"}
        command = [BIN / "rollout-service", "selftest", "config.yaml"]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert (result.returncode, "9 passed, 0 failed, 0 skipped" in output) == (0, True), output
    assert re.search(r"Python 3\S+, rollout-service \S+, torch \S+, transformers \S+, ray \S+", output)
    assert "a-secret" not in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "model", "temporary"]
    assert list((tmp_path / "temporary").glob("rollout*")) == []
    assert {file: file.read_bytes() for file in model.iterdir()} == files


def test_an_engine_that_does_not_start(sabotaged, tmp_path):
    outcomes = sabotaged("no_start")
    assert re.match("(?s)FAIL.*CUDA out of memory", outcomes.pop("start"))
    assert {text[:4] for text in outcomes.values()} == {"skip"}
    [kept] = tmp_path.glob("rollout-selftest-*")
    assert "CUDA out of memory" in Path(kept, "start-1-engine-0.log").read_text()


def test_an_engine_that_dies_as_it_generates(sabotaged):
    outcomes = sabotaged("no_tokens")
    assert outcomes["start"].startswith("ok")
    assert re.match("(?s)FAIL.*an illegal memory access", outcomes["generate"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no_temperature", "temperature. The log-probs fit 1,"), ("wrong_logprobs", "computes another model")],
)
def test_wrong_log_probs(sabotaged, fault, cause):
    outcomes = sabotaged(fault)
    assert re.match(f"FAIL.*{cause}", outcomes["log-probs"])
    assert {outcomes[name] for name in UPDATES} == {"skip: the log-probs are wrong before any update."}
    assert re.match("ok.*not compared", outcomes["memory release"])


def test_each_silent_fault_is_named_though_the_one_before_it_failed(sabotaged):
    faults = ("greedy", "ignore_folders", "lose_weights", "ignore_adapters", "ignore_tensors")
    outcomes = sabotaged(*faults, overrides=["engine.dtype=bfloat16", "engine.lora.max_rank=8"])
    assert outcomes["log-probs"].startswith("ok")
    assert re.match("FAIL.*another distribution", outcomes["frequencies"])
    for name in ("folder update", "adapter", "tensor update"):
        assert re.match("FAIL.*ignored the update", outcomes[name])
    assert re.match("FAIL.*lost its weights", outcomes["memory release"])
    assert outcomes["update while released"].startswith("FAIL")


def test_refused_updates_and_memory_that_is_not_freed(sabotaged, tmp_path):
    sabotaged_engine.nvidia_smi(tmp_path)
    outcomes = sabotaged("refuse_folders", "keep_gpu_memory", "fail_tensors")
    assert re.match("FAIL: WeightsRefused.*has no loader", outcomes["folder update"])
    assert re.match("FAIL.*still hold 70000 of 70000 MiB", outcomes["memory release"])
    assert re.match("FAIL: WeightsRefused.*has no loader", outcomes["update while released"])
    assert re.match("FAIL: WeightsRefused.*unhandled system error", outcomes["tensor update"])


def test_one_missed_tensor_in_bfloat16(sabotaged, tmp_path):
    sabotaged_engine.nvidia_smi(tmp_path)
    outcomes = sabotaged("miss_a_tensor", "free_gpu_memory", overrides=["engine.dtype=bfloat16"])
    assert re.match("FAIL.*applied only in part", outcomes.pop("tensor update"))
    assert {text[:2] for text in outcomes.values()} == {"ok"}
    assert "69100 of 70000 MiB freed" in outcomes["memory release"]
