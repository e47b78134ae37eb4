"""Makes a row's `multimodal_train_inputs`.

Megatron's vision models work out the positions of an image's tokens. Miles's FSDP backend numbers them like text, which
is not how they were sampled. A row's inputs can replace those numbers, but only if it has a micro-batch to itself.
That backend also shards the vision tower by itself, so if one rank runs the tower, all must.
"""

import argparse

import numpy as np
import torch

from rollout_service import ConfigError
from rollout_service.images.tensors import blank_image, pixel_inputs, token_inputs
from rollout_service.images.vision import Vision
from rollout_service.records import NO_VERSION, Tensors, TokenSequence


def check_positions(args: argparse.Namespace) -> None:
    """Refuses the flags under which the trainer would give an image's tokens wrong positions."""
    if getattr(args, "train_backend", None) != "fsdp":
        return
    limit = args.max_tokens_per_gpu if args.use_dynamic_batch_size else args.micro_batch_size
    if limit != 1 or args.qkv_format != "thd":
        raise ConfigError(
            "Batches may have images. Miles's FSDP backend gives their tokens other positions than they were sampled "
            "with, unless each sequence has a micro-batch to itself. Set --qkv-format thd, and --micro-batch-size 1 "
            "or --max-tokens-per-gpu 1."
        )


class ImageInputs:
    """Makes the inputs of one batch's rows. Rows with the same images share their pixels."""

    def __init__(self, args: argparse.Namespace, vision: Vision | None) -> None:
        self._vision = vision
        self._pixels: dict[tuple[bytes, ...], Tensors] = {}
        self._padded_to: int | None = None  # the multiple that the trainer pads a row to, if it needs positions
        self._on_fsdp = getattr(args, "train_backend", None) == "fsdp"
        if vision and self._on_fsdp:
            check_positions(args)  # again, since rows that were added to the live run may be the first with images
            self._padded_to = args.data_pad_size_multiplier

    def fitted(self, sequence: TokenSequence) -> TokenSequence:
        """Returns the sequence, with a blank image at its end if every row of this batch needs an image."""
        if self._vision and self._on_fsdp and not sequence.images:
            return _with_blank_image(sequence, self._vision)
        return sequence

    def of(self, sequence: TokenSequence) -> dict[str, torch.Tensor] | None:
        """Returns the model's inputs for a sequence's images, or None if it has none."""
        images = tuple(sequence.images)
        if not self._vision or not images:
            return None
        if images not in self._pixels:
            self._pixels[images] = pixel_inputs(images, self._vision)
        inputs = dict(self._pixels[images])
        if self._padded_to:
            ids = np.concatenate([sequence.prompt_ids, sequence.response_ids])
            positions = token_inputs(ids, images, self._vision)["position_ids"].T[:, None]
            inputs["position_ids"] = np.pad(positions, [(0, 0), (0, 0), (0, -len(ids) % self._padded_to)])
        return {name: torch.from_numpy(array) for name, array in inputs.items()}


def _with_blank_image(sequence: TokenSequence, vision: Vision) -> TokenSequence:
    """Appends an image that has no loss. No trained token can see it, since they all come before it."""
    image, ids = blank_image(vision)
    after = (0, len(ids))
    routing = sequence.routed_experts
    return TokenSequence(
        prompt_ids=sequence.prompt_ids,
        response_ids=np.concatenate([sequence.response_ids, ids], dtype=np.int32),
        logprobs=np.pad(sequence.logprobs, after),
        versions=np.pad(sequence.versions, after, constant_values=NO_VERSION),
        loss_mask=np.pad(sequence.loss_mask, after),
        per_token={name: np.pad(column, after) for name, column in sequence.per_token.items()},
        routed_experts=None if routing is None else np.pad(routing, [after, (0, 0), (0, 0)], mode="edge"),
        images=[image],
    )
