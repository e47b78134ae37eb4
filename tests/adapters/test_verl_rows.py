"""The rows that the verl adapter makes of a batch."""

import numpy as np

from rollout_service import Batch, Group, TokenSequence
from rollout_service.trainers.verl.rows import RowFormat, rows_of
from tests.support.samples import sample_with


def sequence_of(prompt, versions):
    """A version of -1 is a tool's token."""
    length = len(versions)
    return TokenSequence(
        prompt_ids=np.array(prompt, np.int32),
        response_ids=np.arange(10, 10 + length, dtype=np.int32),
        logprobs=np.full(length, -0.5, np.float32),
        versions=np.array(versions, np.int32),
        loss_mask=np.array(versions) >= 0,
        per_token={"big_logprobs": -np.arange(1, length + 1, dtype=np.float32)},
        routed_experts=np.arange(200, 200 + len(prompt) + length - 1, dtype=np.uint8).reshape(-1, 1, 1),
    )


def test_each_value_stands_where_verl_reads_it():
    samples = [
        sample_with([sequence_of([1, 2], [3, -1, 4, -1]), sequence_of([5], [4])], reward=2.0),
        sample_with([sequence_of([1, 2], [4, 4])], reward=-1.0),
    ]
    row = {"prompt_id": "p", "source": "p", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
    batch = Batch(step=4, groups=[Group(group_id=7, samples=samples, **row)], stats={}, loss_tokens=5)
    rows = rows_of(batch, RowFormat(teacher="big"))

    def listed(name):
        return [each.flatten().tolist() for each in rows.fields[name].unbind()]

    assert rows.keys == ["g7_0_0", "g7_0_1", "g7_1_0"]
    assert listed("input_ids") == [[1, 2, 10, 11, 12, 13], [5, 10], [1, 2, 10, 11]]
    assert listed("rm_scores") == [[0, 0, 2, 0], [2], [0, -1]]
    assert listed("teacher_logprobs") == [[0, -1, -2, -3, -4, 0], [-1, 0], [0, -1, -2, 0]]
    assert listed("routed_experts") == [[200, 201, 202, 203, 204, 0], [200, 0], [200, 201, 202, 0]]
    assert [(tag["min_global_steps"], tag["max_global_steps"]) for tag in rows.tags] == [(3, 4), (4, 4), (4, 4)]
    assert rows.fields["rm_scores"].to_padded_tensor(0).shape == (3, 4)  # and not as wide as all rows together
