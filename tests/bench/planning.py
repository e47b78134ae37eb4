"""What it costs to plan 4,096 sequences of 16,000 tokens with shared prefixes, and how many tokens the plan reads."""

import tempfile
import time
from pathlib import Path

import numpy as np

from tests.bench.trainer import text
from tests.support.trees import client_of, sequence_of

GROUPS, GROUP_SIZE, TOKENS, RANKS = 512, 8, 16_000, 8


def groups_with(system, task):
    common = text(system)
    prompts = (np.concatenate([common, text(task)]) for _ in range(GROUPS))
    return [[[sequence_of(prompt, text(TOKENS - len(prompt)))] for _ in range(GROUP_SIZE)] for prompt in prompts]


def comb():
    """The worst tree: each sequence leaves one long line of tokens a little later than the one before."""
    line = text(TOKENS)
    forks = np.arange(GROUPS * GROUP_SIZE).reshape(GROUPS, GROUP_SIZE) * 3 + 1
    return [[[sequence_of(line[:fork], text(TOKENS - fork))] for fork in group] for group in forks]


BATCHES = {  # each with its `max_tokens`
    "short system prompt, long tasks": (lambda: groups_with(500, 14_500), 32_768),
    "long system prompt, short tasks": (lambda: groups_with(12_000, 3_000), 32_768),
    "the same, with a higher limit": (lambda: groups_with(12_000, 3_000), 131_072),
    "reasoning": (lambda: groups_with(20, 200), 32_768),
    "a fork every third token": (comb, 32_768),
}


def timed(call, *arguments, **keywords):
    began = time.process_time()
    return call(*arguments, **keywords), time.process_time() - began


def tokens_in(micro_batches):
    return sum(tensors["input_ids"].numel() for tensors in micro_batches)


def measure(client, max_tokens):
    batch = client.batch(0)
    parts, whole = timed(batch.micro_batches, max_tokens, share_prefixes=True)
    read, tensors = timed(tokens_in, parts)
    share = {"rank": 0, "world_size": RANKS, "keep_groups": True}
    (_, first), (shard, again) = (timed(client.batch, 0, **share) for _ in range(2))  # the split is cached
    _, of_a_rank = timed(shard.micro_batches, max_tokens, share_prefixes=True)
    total = GROUPS * GROUP_SIZE * TOKENS
    unique = total * (1 - batch.metrics["repeated_tokens"])
    return f"{whole:16.2f}{tensors:9.2f}{of_a_rank:13.2f}{first - again:17.2f}{read / unique:16.2f}{total / read:12.2f}"


if __name__ == "__main__":
    print(
        f"{'CPU seconds':32}  one rank: plan  tensors   of {RANKS}: plan  service's split   read / unique  all / read"
    )
    for name, (make, max_tokens) in BATCHES.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name:32}{measure(client_of(make(), Path(folder)), max_tokens)}", flush=True)
