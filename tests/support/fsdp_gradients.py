"""For torchrun: each rank's share of a batch goes through the reference trainer, and the gradients are saved."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from rollout_service.trainers.grpo.policy import load_policy
from rollout_service.trainers.grpo.ranks import joined_ranks
from rollout_service.trainers.grpo.train import backward, parse_options
from tests.support.trees import advantages_of, client_of, sequence_of

# The prompts and responses of two samples. The first has more sequences, so the other's rank needs fillers.
SEQUENCES = [
    [([5, 6, 7], [8, 9]), ([5, 6, 7], [8, 10, 11]), ([20], [21] * 14), ([5, 6], [30] * 9), ([40], [41] * 9)],
    [([5, 6, 7], [12, 13, 14])],
]
ADVANTAGES = advantages_of(0, 2)
SAMPLED_LOGPROB = -7.5  # near the tiny model's own, so that some importance weights are capped and some are not
LOSS_TOKENS = sum(len(response) for sample in SEQUENCES for _, response in sample)
MAX_TOKENS = 12
TEMPERATURE = 0.7

if __name__ == "__main__":
    folder, *cases = sys.argv[1:]
    sampled = [[np.full(len(response), SAMPLED_LOGPROB, np.float32) for _, response in each] for each in SEQUENCES]
    group = [
        [sequence_of(*ids, logprobs=logprobs) for ids, logprobs in zip(*pair, strict=True)]
        for pair in zip(SEQUENCES, sampled, strict=True)
    ]
    with joined_ranks("cpu") as ranks, tempfile.TemporaryDirectory() as store:
        client = client_of([group], Path(store), temperature=TEMPERATURE)
        batch = client.batch(0, rank=ranks.rank, world_size=ranks.world_size)
        for index, flags in enumerate(cases):
            options = parse_options(["demo", "--max-tokens", str(MAX_TOKENS), *flags.split()])
            model = load_policy(options, ranks)
            backward(model, batch, options, ranks)
            weights = model.named_parameters()
            gradients = {name: weight.grad.full_tensor() for name, weight in weights if weight.requires_grad}
            if ranks.is_first:
                torch.save(gradients, Path(folder, f"{index}.pt"))
