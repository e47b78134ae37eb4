"""For torchrun: each rank's share of a batch goes through the reference trainer, and the gradients are saved."""

import sys
from pathlib import Path

import numpy as np
import torch

from rollout_service import Batch, Group, TokenSequence
from rollout_service.trainers.grpo.policy import load_policy
from rollout_service.trainers.grpo.ranks import joined_ranks
from rollout_service.trainers.grpo.train import backward, parse_options
from tests.support.samples import sample_with

# The prompts and responses of two samples. The first has more sequences, so the other's rank needs fillers.
SEQUENCES = [
    [([5, 6, 7], [8, 9]), ([5, 6, 7], [8, 10, 11]), ([20], [21] * 14), ([5, 6], [30] * 9), ([40], [41] * 9)],
    [([5, 6, 7], [12, 13, 14])],
]
ADVANTAGES = [1.0, -0.5]
SAMPLED_LOGPROB = -7.5  # near the tiny model's own, so that some importance weights are capped and some are not
LOSS_TOKENS = sum(len(response) for sample in SEQUENCES for _, response in sample)
MAX_TOKENS = 12


def sequence_of(prompt, response):
    return TokenSequence(
        prompt_ids=np.array(prompt, np.int32),
        response_ids=np.array(response, np.int32),
        logprobs=np.full(len(response), SAMPLED_LOGPROB, np.float32),
        versions=np.zeros(len(response), np.int32),
        loss_mask=np.ones(len(response), bool),
    )


def batch_of(samples, advantages, loss_tokens, **shard):
    made = [sample_with([sequence_of(*each) for each in sample]) for sample in samples]
    for sample, advantage in zip(made, advantages, strict=True):
        sample.advantage = advantage
    group = Group(group_id=0, prompt_id="", source="", epoch=0, prompt="", answer=None, metadata={}, samples=made)
    return Batch(0, [group], {}, loss_tokens, _packs=True, **shard)


if __name__ == "__main__":
    folder, *cases = sys.argv[1:]
    lengths = [[len(prompt + response) for prompt, response in sample] for sample in SEQUENCES]
    with joined_ranks("cpu") as ranks:
        batch = batch_of([SEQUENCES[ranks.rank]], [ADVANTAGES[ranks.rank]], LOSS_TOKENS, _lengths_by_rank=lengths)
        for index, flags in enumerate(cases):
            policy = load_policy(parse_options(["demo", *flags.split()]), ranks)
            backward(policy, batch, MAX_TOKENS, ranks)
            weights = policy.model.named_parameters()
            gradients = {name: weight.grad.full_tensor() for name, weight in weights if weight.requires_grad}
            if ranks.is_first:
                torch.save(gradients, Path(folder, f"{index}.pt"))
