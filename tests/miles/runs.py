"""Runs Miles's own scripts with the adapter, and reads what Miles says that it trained on."""

import os
import re
import secrets
import subprocess
import tempfile
from typing import NamedTuple

import torch

from tests.support.docs import code_in
from tests.support.services import ROOT

# Miles's router and torch's stores listen on every address, whatever they are told. So a run gets a network that has
# only loopback. All of its processes end with the first.
CONFINED = "bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent"
ON_A_CPU = """
--train-backend fsdp --distributed-backend gloo --attn-implementation sdpa --actor-num-nodes 1
--rollout-num-gpus 1 --rollout-num-gpus-per-engine 1
--sglang-device cpu --sglang-dtype float32 --sglang-attention-backend torch_native --sglang-sampling-backend pytorch
--sglang-grammar-backend none --sglang-disable-overlap-schedule --sglang-sleep-on-idle --sglang-log-level-http warning
--sglang-max-total-tokens 16384 --sglang-max-running-requests 64
"""
VARIABLES = {
    "MILES_HOST_IP": "127.0.0.1",  # or Miles aims a socket at a public address
    "SGLANG_HOST_IP": "127.0.0.1",  # as would SGLang
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0",  # SGLang takes its GPU's number for a place in this list
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "RAY_DEDUP_LOGS": "0",
}


class Row(NamedTuple):
    """One sequence as Miles trained on it. The log-probs are those of the trained tokens."""

    tokens: torch.Tensor
    trained: torch.Tensor  # a mask as long as the response
    sampled_logprobs: torch.Tensor
    logprobs: torch.Tensor

    @property
    def gaps(self):
        return (self.logprobs - self.sampled_logprobs).abs()


class MilesRun:
    """One start of a script of Miles's. The config is `folder/config.yaml`, and `name` is a folder for the records."""

    def __init__(self, python, miles, folder, name, script, flags):
        self.records = folder / name
        self.records.mkdir()
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | VARIABLES
        environment |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{miles}", "SGLANG_ADMIN_API_KEY": secrets.token_hex(16)}
        environment["ROLLOUT_SERVICE_CONFIG"] = str(folder / "config.yaml")
        ours = code_in("miles.md", "Add the adapter", "text")[0]
        dumps = ["--save-debug-train-data", self.records / "{rollout_id}-{rank}.pt"]
        command = [*CONFINED.split(), python, "-m", "tests.miles.with_ray", miles / script]
        # A socket's path may have 107 bytes, so Ray cannot use the test's folder.
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch, (self.records / "log").open("w") as log:
            environment["TMPDIR"] = scratch
            arguments = [*f"{ours} {ON_A_CPU} {flags}".split(), *dumps]
            ended = subprocess.run([*command, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
        assert ended.returncode == 0, self.log[-6000:]

    @property
    def log(self):
        return (self.records / "log").read_text(errors="replace")

    @property
    def steps(self):
        return sorted(int(file.name.split("-")[0]) for file in self.records.glob("*-0.pt"))

    def rows(self, step):
        """The rows of all ranks."""
        rows = []
        for file in sorted(self.records.glob(f"{step}-*.pt")):
            data = torch.load(file, weights_only=False)["rollout_data"]
            columns = (data[name] for name in ("tokens", "loss_masks", "rollout_log_probs", "log_probs"))
            for tokens, mask, sampled, logprobs in zip(*columns, strict=True):
                rows.append(Row(tokens, mask.bool(), sampled[mask.bool()], logprobs[mask.bool()]))
        return rows

    def largest_gap(self, step):
        return torch.cat([row.gaps for row in self.rows(step)]).max().item()

    def logged(self, metric):
        """Each value that Miles has logged for a metric."""
        return [float(value) for value in re.findall(rf"'{metric}': ([-+.e\d]+)", self.log)]
