"""Converts a batch to the trainer's rows: one of its `Sample` objects for each sequence."""

import itertools
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollout_service.client.batch import Batch
from rollout_service.records import NO_VERSION, Sample, TokenSequence
from rollout_service.rewards.forms.slime import scored_sample
from rollout_service.trainers.slime.framework import row_class
from rollout_service.trainers.slime.images import ImageInputs
from rollout_service.trainers.slime.layout import RowLayout

ADVANTAGE_KEY = "rollout_service_advantage"  # in a row's `metadata`


def rows_of(
    batch: Batch, layout: RowLayout, images: ImageInputs, *, reward_key: str | None, teacher_column: str | None
) -> list[list[Any]]:
    """Returns each group's rows, with a sample's rows next to each other."""
    sequences_of = _sequences_to_train(batch.samples, layout)
    rows_per_sample = sum(map(len, sequences_of.values())) / len(sequences_of)
    kind = row_class()
    numbers = itertools.count()
    rows: list[list[Any]] = [[] for _ in batch.groups]
    for group, its_rows in zip(batch.groups, rows, strict=True):
        for position, sample in enumerate(group.samples):
            sequences = list(map(images.fitted, sequences_of[sample]))
            for sequence, share in zip(sequences, _token_shares(sequences), strict=True):
                row = scored_sample(kind, group, position, replace(sample, sequences=[sequence]), reward_key)
                if layout.shares_ids:
                    row.rollout_id = row.index
                elif rows_per_sample > 1:  # Miles takes rows of one index for one sample
                    row.index = next(numbers)
                # The trainer takes the mean of each row's tokens, and then the mean of the rows.
                weight = share * rows_per_sample if layout.scales_advantages else 1
                row.metadata[ADVANTAGE_KEY] = sample.advantage * weight
                row.multimodal_train_inputs = images.of(sequence)
                if sequence.routed_experts is not None:
                    row.rollout_routed_experts = sequence.routed_experts.astype(np.int32)
                if teacher_column:
                    row.teacher_log_probs = sequence.per_token[teacher_column].tolist()
                its_rows.append(row)
    return rows


def _sequences_to_train(samples: list[Sample], layout: RowLayout) -> dict[Sample, list[TokenSequence]]:
    """Returns each sample's sequences. The last sample of an optimizer step also has that step's fillers."""
    # The trainer slices a response as `tokens[-length:]`, so it cannot take an empty one.
    sequences_of = {
        sample: [sequence for sequence in sample.sequences if len(sequence.response_ids)] or [_filler(sample)]
        for sample in samples
    }
    for start in range(0, len(samples), layout.step_samples):
        step = samples[start : start + layout.step_samples]
        missing = -sum(len(sequences_of[sample]) for sample in step) % layout.row_multiple
        sequences_of[step[-1]] += [_filler(step[-1])] * missing
    return sequences_of


def _filler(sample: Sample) -> TokenSequence:
    """Returns a sequence of two tokens with no loss. Both are the sample's first token, which is never an image's."""
    real = sample.sequences[0]
    return TokenSequence(
        prompt_ids=real.prompt_ids[:1],
        response_ids=real.prompt_ids[:1],
        logprobs=np.zeros(1, np.float32),
        versions=np.full(1, NO_VERSION, np.int32),
        loss_mask=np.zeros(1, np.bool_),
        per_token={name: np.zeros(1, column.dtype) for name, column in real.per_token.items()},
        routed_experts=None if real.routed_experts is None else real.routed_experts[:1],
    )


def _token_shares(sequences: list[TokenSequence]) -> list[float]:
    """Returns each sequence's share of the tokens that are trained in all of them."""
    counts = [int(sequence.loss_mask.sum()) for sequence in sequences]
    return [count / max(sum(counts), 1) for count in counts]
