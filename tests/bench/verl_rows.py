"""Times what the verl adapter does in verl's driver for one large batch. Run it in verl's environment.

TransferQueue is the real one, on a local Ray. Storing the rows there is timed apart, since verl's own agent loops
must do that too. With several sequences in a sample, the adapter computes the advantages in verl's place, and what that
takes beyond verl's own way counts.
"""

import contextlib
import importlib.resources
import os
import statistics
import tempfile
import time
import types
from pathlib import Path

import numpy as np

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)

import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import PPOTrainer

from rollout_service import Batch, Group, Sample, TokenSequence
from rollout_service.trainers.verl.gap import logprob_gaps
from rollout_service.trainers.verl.rows import RowFormat, rows_of
from rollout_service.trainers.verl.whole_samples import estimate_by_sample, in_mini_batches

CONFIG = OmegaConf.load(importlib.resources.files("verl") / "trainer/config/_generated_ppo_trainer.yaml")
CONFIG.algorithm.adv_estimator = "grpo"
CONFIG.algorithm.rollout_correction.rollout_is = "token"
GROUP_SIZE = 8
ROUNDS = 4
# Sequences, tokens in each on average, and sequences in a sample.
SHAPES = [(256, 1000, 1), (4096, 8000, 1), (4096, 8000, 4), (16384, 500, 1)]


def batch_of(sequences, tokens, per_sample):
    random = np.random.default_rng(0)

    def sequence(length):
        response = length - length // 8
        return TokenSequence(
            prompt_ids=random.integers(0, 150_000, length // 8, np.int32),
            response_ids=random.integers(0, 150_000, response, np.int32),
            logprobs=-random.random(response, np.float32),
            versions=np.zeros(response, np.int32),
            loss_mask=np.ones(response, np.bool_),
        )

    spread = random.integers(0, tokens // 2, sequences // 2)
    lengths = iter(random.permutation(np.concatenate([tokens - spread, tokens + spread])))
    scored = {"text": "", "finish_reason": "stop", "seed": 0, "reward": 1.0, "scores": {}}
    row = {"prompt_id": "", "source": "", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
    groups = []
    for group_id in range(sequences // per_sample // GROUP_SIZE):
        parts = ([sequence(next(lengths)) for _ in range(per_sample)] for _ in range(GROUP_SIZE))
        groups.append(
            Group(
                group_id=group_id,
                samples=[Sample(group_id=group_id, sequences=each, **scored) for each in parts],
                **row,
            )
        )
    return Batch(step=0, groups=groups, stats={}, loss_tokens=0)


def one_step(batch, per_sample, number):
    """CPU seconds of this process: the adapter's own, and those of storing the rows."""
    seconds = {}

    @contextlib.contextmanager
    def timed(name):
        began = time.process_time()
        yield
        seconds[name] = time.process_time() - began

    with timed("rows"):
        rows = rows_of(batch, RowFormat())
    with timed("store"):
        meta = tq.kv_batch_put(rows.keys, "train", fields=rows.fields, tags=rows.tags)
    if per_sample > 1:
        with timed("mini-batches"):
            meta, _ = in_mini_batches(meta, groups=16, ranks=8, unit=1, filler_token=0)
    old = rows.fields.select("rollout_log_probs").rename_key_("rollout_log_probs", "old_log_probs")
    tq.kv_batch_put(rows.keys, "train", fields=old)
    with timed("gap"):
        logprob_gaps(meta.partition_id, dict(zip(rows.keys, rows.members, strict=True)))
    if per_sample > 1:
        ways = {
            "advantages": lambda: estimate_by_sample(meta, CONFIG.algorithm, None),
            "verl": lambda: PPOTrainer._compute_advantage(types.SimpleNamespace(config=CONFIG), meta, {}),
        }
        for name in sorted(ways, reverse=number % 2):  # in turns, since the first pays for fresh memory
            with timed(name):
                ways[name]()
        print(f"  advantages: {seconds['advantages']:.2f} s by sample, {seconds['verl']:.2f} s in verl's own way")
        seconds["advantages"] = max(seconds["advantages"] - seconds.pop("verl"), 0)
    tq.kv_clear(meta.keys, "train")
    return seconds


def main():
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        os.environ["HOME"] = home
        ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=10**8, _temp_dir=home)
        tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 2}}}))
        for sequences, tokens, per_sample in SHAPES:
            batch = batch_of(sequences, tokens, per_sample)
            rounds = [one_step(batch, per_sample, number) for number in range(ROUNDS)]
            medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
            stored = medians.pop("store")
            parts = ", ".join(f"{name} {value:.2f}" for name, value in medians.items())
            print(
                f"{sequences:,} sequences of {tokens:,} tokens, {per_sample} a sample: the adapter takes "
                f"{sum(medians.values()):.2f} s of CPU ({parts}), and storing the rows {stored:.2f} s",
                flush=True,
            )
        tq.close()
        ray.shutdown()


if __name__ == "__main__":
    main()
