"""Lays a batch out as TRL's rows: one for each sample, with the responses of its sequences joined.

TRL weighs, masks and clips by row, so every loss takes a sample as one, however many sequences it has. The model never
reads a row, but the sequences behind it (see `forward.py`).
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from rollout_service import Batch, Group, Sample, TokenSequence
from rollout_service.records import Array

Row = Group  # cut down to one sample. As groups, any rows make a `Batch` again, with the model's settings for images
_ANY_PROMPT = (0, 0)  # two tokens, so that the shift by one leaves something


def rows_of(batch: Batch, size: int) -> list[Row]:
    """Returns `size` rows. Fillers complete a run's last batch, which may be short."""
    rows = [replace(group, samples=[sample]) for group in batch.groups for sample in group.samples]
    return rows + [filler(rows[0])] * (size - len(rows))


def samples_in(rows: list[Row]) -> list[Sample]:
    """Returns each row's sample."""
    return [row.samples[0] for row in rows]


def filler(like: Row, prompt_ids: Sequence[int] = _ANY_PROMPT, images: Sequence[bytes] = ()) -> Row:
    """Returns a row with nothing to train on. Its reward is NaN, which TRL leaves out of its statistics."""
    no_ids = np.zeros(0, np.int32)
    sequence = TokenSequence(
        prompt_ids=np.array(prompt_ids, np.int32),
        response_ids=no_ids,
        logprobs=np.zeros(0, np.float32),
        versions=no_ids,
        loss_mask=np.zeros(0, np.bool_),
        images=list(images),
    )
    sample = replace(like.samples[0], sequences=[sequence], reward=math.nan, advantage=0.0, turn_advantages=[])
    return replace(like, samples=[sample])


def joined(sample: Sample, column: str) -> Array:
    """Joins one per-token field of a sample's sequences. TRL takes no empty row, so that has a 0, which is masked."""
    values = np.concatenate([getattr(sequence, column) for sequence in sample.sequences])
    return values if len(values) else np.zeros(1, values.dtype)


def rollout_of(samples: list[Sample]) -> dict[str, object]:
    """Returns the samples in the form that TRL expects of a `rollout_func`."""
    return {
        "prompt_ids": [sample.prompt_ids.tolist() for sample in samples],
        "completion_ids": [joined(sample, "response_ids").tolist() for sample in samples],
        "logprobs": [joined(sample, "logprobs").tolist() for sample in samples],
        "env_mask": [joined(sample, "loss_mask").astype(int).tolist() for sample in samples],
    }
