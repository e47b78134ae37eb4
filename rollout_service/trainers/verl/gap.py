"""Measures how far verl's old log-probs are from the sampled ones.

verl's own `rollout_probs_diff` compares probabilities, and so misses any gap at an unlikely token.
"""

from collections.abc import Mapping

import numpy as np
import transfer_queue as tq

from rollout_service.client.tensors import BatchSequence
from rollout_service.records import Metrics


def logprob_gaps(partition: str, members: Mapping[str, BatchSequence]) -> Metrics:
    """Returns the mean and the largest gap over the trained tokens of the rows with these keys."""
    old = tq.kv_batch_get(list(members), partition, select_fields=["old_log_probs"])["old_log_probs"]
    sequences = [member.sequence for member in members.values()]
    rows = zip(np.split(old.values().numpy(), old.offsets()[1:-1].numpy()), sequences, strict=True)
    gaps = np.concatenate([np.abs(row - each.logprobs)[each.loss_mask] for row, each in rows])
    return {"service/logprob_gap/mean": float(gaps.mean()), "service/logprob_gap/max": float(gaps.max())}
