"""Runs verl's own `main_ppo` in its own environment, on two ranks, and reads what it logs."""

import json
import os
import subprocess
import sys
import uuid

import pyarrow as pa
import pyarrow.parquet as pq

from rollout_service.usercode import lifeline
from tests.support.services import MARK, ROOT, eventually

A = "actor_rollout_ref"
TOLERANCE = 1e-4
# A random model can learn this within a few steps.
LOW_WORDS = """
import importlib.metadata

def compute_score(data_source, solution_str, ground_truth, extra_info, below):
    assert (data_source, ground_truth, extra_info["index"] >= 0) == ("words", "w1", True)
    assert importlib.metadata.version("transformers") == "5.9.0"  # verl's, and not the service's
    print("What a reward prints is no answer.")
    numbers = [int(word[1:]) for word in solution_str.split() if word[1:].isdecimal()]
    return sum(number < below for number in numbers) / 8
"""


def verl_python():
    """A missing environment is a failure, never a skip."""
    python = os.environ.get("ROLLOUT_VERL_PYTHON")
    assert python, "Run these tests with `make test-verl`, which installs verl."
    return python


def on_loopback(folder):
    """The variables that keep verl's Ray from outside addresses, and from any other Ray."""
    (folder / "home").mkdir(exist_ok=True)
    (folder / "home/ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(folder / "home"),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
    }


def logged_in(folder):
    """verl's metrics by step."""
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {line["step"]: line["data"] for line in map(json.loads, lines)}


def launching(folder, **changes):
    """verl's own files and reward, and the overrides with which the adapter launches a service from them."""
    for split, count in {"train": 200, "test": 8}.items():
        rows = [
            {
                "data_source": "words",
                "prompt": [{"role": "user", "content": " ".join([f"w{row}"] * (1 + row % 3))}],
                "reward_model": {"ground_truth": "w1"},
                "extra_info": {"index": row},
            }
            for row in range(count)
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
    (folder / "reward.py").write_text(LOW_WORDS)
    return {
        "data.train_files": "train.parquet",
        "data.val_files": "test.parquet",
        "data.max_response_length": 8,
        "reward.custom_reward_function.path": "reward.py",
        "+reward.custom_reward_function.reward_kwargs.below": 200,
        "+rollout_service.python": sys.executable,
    } | changes


class Verl:
    def __init__(self, folder, model, overrides, env=None):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.env = on_loopback(folder) | {MARK: self.mark} | (env or {})
        on_a_cpu = (ROOT / "deploy/verl-cpu/overrides.txt").read_text().split()
        self.overrides = dict(line.split("=") for line in on_a_cpu) | {
            "trainer.v1.trainer_mode": "rollout_service",
            f"{A}.model.path": model,
            "algorithm.adv_estimator": "grpo",
            "data.train_batch_size": 4,
            f"{A}.rollout.n": 4,
            f"{A}.actor.ppo_mini_batch_size": 4,
            f"{A}.actor.optim.lr": 1e-2,
            f"{A}.actor.use_dynamic_bsz": True,
            "trainer.total_training_steps": 3,
            "trainer.val_before_train": False,
            "trainer.logger": "file",
            "trainer.default_local_dir": "checkpoints",
            **overrides,
        }

    def start(self):
        (self.folder / "metrics.jsonl").unlink(missing_ok=True)
        words = [f"{key}={value}" for key, value in self.overrides.items()]
        with (self.folder / "verl.log").open("w") as log:
            command = [verl_python(), "-m", "verl.trainer.main_ppo", *words]
            self.process = lifeline.spawn(command, self.env, log.fileno(), subprocess.STDOUT, cwd=self.folder)
        return self

    def wait(self):
        try:
            return self.process.wait(550)
        finally:
            lifeline.kill(self.process)

    def train(self):
        """The metrics by step."""
        assert self.start().wait() == 0, self.output[-6000:]
        return self.logged

    def refusal(self):
        assert self.start().wait() != 0
        assert not self.logged
        return self.output

    def wait_for_step(self, step):
        eventually(lambda: step in self.logged or self.process.poll() is not None, seconds=500)
        assert step in self.logged, self.output[-6000:]

    @property
    def logged(self):
        return logged_in(self.folder)

    @property
    def output(self):
        return (self.folder / "verl.log").read_text()


def column(logged, name):
    return [metrics[name] for metrics in logged.values() if name in metrics]


def gaps_of(logged):
    """For each step, the largest gap between verl's old log-probs and the sampled ones."""
    gaps = column(logged, "service/logprob_gap/max")
    print("Largest gaps:", " ".join(f"{gap:.2g}" for gap in gaps))
    return gaps
