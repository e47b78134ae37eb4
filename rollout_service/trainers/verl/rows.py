"""Turns a batch into verl's rows, one for each sequence."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from rollout_service.client.batch import Batch
from rollout_service.client.tensors import BatchSequence, members_of, routing_of
from rollout_service.images.tensors import pixel_inputs, token_inputs
from rollout_service.images.vision import Vision
from rollout_service.records import Array, TokenSequence, teacher_column, vision_among

MROPE_POSITIONS = 4  # of a token under M-RoPE: its index, and then time, height and width


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    """What verl's rows must have in this run, beyond the fields that they always have."""

    mrope: bool = False  # whether the model takes four positions for each token, also in a batch without images
    teacher: str | None = None
    answers: bool = False  # for `trainer.rollout_data_dir`


@dataclass(frozen=True, kw_only=True)
class VerlRows:
    """A batch for TransferQueue. verl reads what belongs together from the keys, GROUP_SAMPLE_SEQUENCE."""

    keys: list[str]
    fields: TensorDict
    tags: list[dict[str, Any]]
    members: list[BatchSequence]


def rows_of(batch: Batch, form: RowFormat) -> VerlRows:
    groups = [group for group in batch.groups for _ in group.samples]  # by sample
    members = members_of(batch.samples)
    sequences = [member.sequence for member in members]
    uids = [f"g{groups[member.sample_index].group_id}" for member in members]
    mask = jagged([sequence.loss_mask for sequence in sequences], np.int64)
    lengths = [member.tokens for member in members]
    ids = [part for sequence in sequences for part in (sequence.prompt_ids, sequence.response_ids)]
    fields: dict[str, Any] = {
        "uid": NonTensorStack(*uids),
        "num_turns": NonTensorStack(*(2 * member.sample.turns for member in members)),  # verl counts both sides
        "prompts": jagged([sequence.prompt_ids for sequence in sequences], np.int64),
        "responses": jagged([sequence.response_ids for sequence in sequences], np.int64),
        "input_ids": jagged(ids, np.int64, lengths),
        "response_mask": mask,
        "loss_mask": mask,
        "rollout_log_probs": jagged([sequence.logprobs for sequence in sequences], np.float32),
        "rm_scores": scores_on([member.sample.reward for member in members], mask),
    }
    if form.mrope:
        fields |= _image_fields(sequences, fields["input_ids"], vision_among(batch.groups))
    else:
        positions = np.arange(max(lengths))
        fields["position_ids"] = jagged([positions[:length] for length in lengths], np.int64)
    if routings := [routing_of(each.routed_experts) for each in sequences if each.routed_experts is not None]:
        fields["routed_experts"] = jagged(routings, np.int16)
    if form.teacher:
        fields["teacher_logprobs"] = jagged([_teacher_row(each, form.teacher) for each in sequences], np.float32)
    if form.answers:
        answers = ({"ground_truth": groups[member.sample_index].answer} for member in members)
        fields["reward_model"] = NonTensorStack(*answers)
    return VerlRows(
        keys=[f"{uid}_{each.sample_index}_{each.sequence_index}" for uid, each in zip(uids, members, strict=True)],
        fields=TensorDict(fields, batch_size=[len(members)]),
        tags=[_tag(member, batch.step) for member in members],
        members=members,
    )


def nested(values: torch.Tensor, offsets: torch.Tensor, *, jagged_dim: int = 1) -> torch.Tensor:
    """Returns the values as rows, without a copy. If not told the longest row, torch would pad each to all values."""
    longest = int(offsets.diff().max())
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=jagged_dim, max_seqlen=longest)


def jagged(parts: Sequence[Array], dtype: type[np.generic], lengths: Sequence[int] | None = None) -> torch.Tensor:
    """Joins arrays into a nested tensor, with one copy. Each is a row, unless `lengths` cuts the rows otherwise."""
    offsets = np.cumsum([0, *(lengths or map(len, parts))])
    values = np.concatenate(parts, dtype=dtype)
    return nested(torch.from_numpy(values), torch.from_numpy(offsets))


def scores_on(rewards: Sequence[float], mask: Any) -> torch.Tensor:
    """Returns verl's `rm_scores`, with each row's reward on its last trained token. GAE skips the others."""
    trained = mask.values().numpy()
    offsets = mask.offsets().tolist()
    scores = np.zeros(len(trained), np.float32)
    for reward, start, stop in zip(rewards, offsets, offsets[1:], strict=False):
        after_the_last = 0 if trained[stop - 1] else int(trained[start:stop][::-1].argmax())
        scores[stop - 1 - after_the_last] = reward
    return nested(torch.from_numpy(scores), mask.offsets())


def _teacher_row(sequence: TokenSequence, teacher: str) -> Array:
    """Returns the teacher's log-probs in verl's layout, where each position has that of the token after it."""
    column = np.zeros((len(sequence.prompt_ids) + len(sequence.response_ids), 1), np.float32)
    column[len(sequence.prompt_ids) - 1 : -1, 0] = sequence.per_token[teacher_column(teacher)]
    return column


def _image_fields(sequences: list[TokenSequence], input_ids: Any, vision: Vision | None) -> dict[str, Any]:
    @functools.cache  # the samples of a group have the same images
    def pixels(*images: bytes) -> dict[str, torch.Tensor]:
        if not images or not vision:
            return {}
        inputs = {name: torch.from_numpy(array) for name, array in pixel_inputs(images, vision).items()}
        return inputs | {"images_seqlens": inputs["image_grid_thw"].prod(1)}

    positions = []
    for sequence, ids in zip(sequences, input_ids.unbind(), strict=True):
        if vision:
            positions.append(token_inputs(ids.numpy(), sequence.images, vision)["position_ids"].T)
        else:
            positions.append(np.broadcast_to(np.arange(len(ids)), (MROPE_POSITIONS, len(ids))))
    values = torch.from_numpy(np.concatenate(positions, axis=1))
    return {
        "position_ids": nested(values, input_ids.offsets(), jagged_dim=2),
        "multi_modal_inputs": NonTensorStack(*(pixels(*sequence.images) for sequence in sequences)),
    }


def _tag(member: BatchSequence, step: int) -> dict[str, Any]:
    sequence = member.sequence
    return {
        "status": "success",
        "prompt_len": len(sequence.prompt_ids),
        "response_len": len(sequence.response_ids),
        "seq_len": member.tokens,
        "global_steps": step + 1,
        "min_global_steps": int(sequence.versions.view(np.uint32).min()),  # NO_VERSION, -1, is then the greatest
        "max_global_steps": int(sequence.versions.max()),
    }
