"""A batch of samples with several sequences, and the weight that each of its tokens must have in the loss."""

import itertools
import json
import os
import subprocess

import numpy as np
import pytest

from rollout_service import Batch, Group
from rollout_service.records import TokenSequence
from tests.support.samples import sample_with
from tests.support.services import ROOT

OUR_ADVANTAGES = {"custom_reward_post_process_path": "rollout_service.trainers.slime.sample_advantages"}
ONE_STEP = {"use_dynamic_global_batch_size": True, "use_dynamic_batch_size": True} | OUR_ADVANTAGES
# Two groups of three samples. Each has a reward, and the number of trained tokens in each of its sequences.
REWARDS = [1.0, 0.0, 0.0, 1.0, 1.0, 4.0]
TRAINED = [[3, 1], [2], [1, 1, 2], [4], [2, 0], [1, 2]]
# The groups' means are 1/3 and 2, and their deviations 1/sqrt(3) and sqrt(3).
ADVANTAGES = [each / 3**0.5 for each in (2, -1, -1, -1, -1, 2)]
UNTRAINED = 7
VOCABULARY = 700


def trained_ids(sample):
    """No two trained tokens of the batch have the same id."""
    return range(100 * (sample + 1), 100 * (sample + 1) + sum(TRAINED[sample]))


def branched_batch():
    def sequence(ids):
        response = np.array([*ids[:1], UNTRAINED, *ids[1:]] if ids else [], np.int32)
        return TokenSequence(
            prompt_ids=np.full(3, UNTRAINED, np.int32),
            response_ids=response,
            logprobs=np.zeros(len(response), np.float32),
            versions=np.zeros(len(response), np.int32),
            loss_mask=response != UNTRAINED,
        )

    def sample(number):
        ids = iter(trained_ids(number))
        sequences = [sequence(list(itertools.islice(ids, count))) for count in TRAINED[number]]
        return sample_with(sequences, group_id=number // 3, reward=REWARDS[number], advantage=ADVANTAGES[number])

    row = {"prompt_id": "p", "source": "p", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
    groups = [Group(group_id=at, samples=[sample(3 * at + each) for each in range(3)], **row) for at in range(2)]
    return Batch(step=0, groups=groups, stats={}, loss_tokens=sum(map(sum, TRAINED)))


def by_sample(*steps):
    """The loss's derivative by each token's log-prob, in each optimizer step, if a step is the mean of its samples."""
    return [
        {str(token): -ADVANTAGES[at] / sum(TRAINED[at]) / len(step) for at in step for token in trained_ids(at)}
        for step in steps
    ]


def by_token():
    """The same for one step that sums over tokens."""
    return [{str(token): -ADVANTAGES[at] for at in range(6) for token in trained_ids(at)}]


def check_weights(python, checkout, trainer, model, cases):
    """Runs `token_weights` with each case's flags, and compares what it prints with the case's weights."""
    flags = [{"hf_checkpoint": str(model)} | each for each, _ in cases]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [ROOT, checkout])))}
    environment |= {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, "-m", "tests.miles.token_weights", trainer, json.dumps(flags)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    for (each, expected), steps in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
        assert steps == [pytest.approx(step, rel=1e-4) for step in expected], each
