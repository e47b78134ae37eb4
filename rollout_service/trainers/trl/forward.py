"""Runs the model on the sequences behind some of TRL's rows, each in its own context and with its own images."""

import dataclasses
from typing import NamedTuple

import torch
from msgspec.structs import replace

from rollout_service import Batch
from rollout_service.images.tensors import IMAGE_KEYS, blank_image
from rollout_service.images.vision import Vision
from rollout_service.records import vision_among
from rollout_service.trainers.trl.rows import Row, filler, joined, samples_in

_NO_LABEL = -100  # transformers' mark for a token that the head need not score
_BY_IMAGE = ("pixel_values", "image_grid_thw")  # the inputs that have no entry for each token


class TokenScores(NamedTuple):
    """What TRL's loss needs of the model. The first two have the shape of the rows, with 0 at untrained tokens."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None = None
    aux_loss: torch.Tensor | None = None


class ForwardPass:
    """One call of the model on all sequences of some rows, which TRL has padded to `width`.

    It is always one call, since DDP and FSDP hang if processes make different numbers of them.
    """

    def __init__(
        self, batch: Batch, rows: list[Row], width: int, *, distributed: bool, device: torch.device, multiple: int
    ) -> None:
        samples = samples_in(rows)
        self._trained = torch.zeros(len(rows), width, dtype=torch.bool)
        for trained, sample in zip(self._trained, samples, strict=True):
            mask = joined(sample, "loss_mask")
            trained[: len(mask)] = torch.from_numpy(mask)
        self._trained = self._trained.to(device)

        vision = vision_among(batch.groups)
        has_images = any(sequence.images for sample in samples for sequence in sample.sequences)
        if distributed and vision and not has_images:
            # Another process may have an image, and a sharded vision tower must run on all of them or on none.
            rows = [*rows, _blank_image(rows[0], vision)]
        part = dataclasses.replace(batch, groups=rows)
        packed = _is_better_packed(part)
        tensors = part.to_torch(packed=packed, device=device)
        names = {"input_ids", "attention_mask", *IMAGE_KEYS}
        if packed or vision:  # otherwise the positions are the model's default, and some models take none
            names.add("position_ids")
        self._inputs = {name: tensor for name, tensor in tensors.items() if name in names}
        self._inputs["labels"] = tensors["input_ids"].masked_fill(~tensors["loss_mask"], _NO_LABEL)
        if not packed:
            self._inputs = _padded(self._inputs, multiple)
        self._advantages = tensors["advantages"][tensors["loss_mask"]]

    @property
    def advantages(self) -> torch.Tensor:
        """Each token's advantage, in the shape of the rows."""
        return self._as_rows(self._advantages)

    def run(self, model: torch.nn.Module, *, entropies: bool = False, aux_loss: bool = False) -> TokenScores:
        """Scores the trained tokens with the head that TRL has put on the model, which applies the temperature."""
        options = {"output_router_logits": True} if aux_loss else {}
        output = model(**self._inputs, **options, fused_lm_head=True)
        scored = self._inputs["labels"][:, 1:] != _NO_LABEL  # a token is predicted at the one before it
        return TokenScores(
            logprobs=self._as_rows(output.log_probs[scored]),
            entropies=self._as_rows(output.entropy[scored]) if entropies else None,
            aux_loss=output.aux_loss,
        )

    def _as_rows(self, values: torch.Tensor) -> torch.Tensor:
        """Lays out one value for each trained token. Sequences and rows have those tokens in the same order."""
        return values.new_zeros(self._trained.shape).masked_scatter(self._trained, values)


def _is_better_packed(batch: Batch) -> bool:
    """Whether to join the sequences into one, as when short branches stand beside a long conversation.

    Packing saves all padding. But most attention kernels then work on the square of the whole length, so it is chosen
    only where that is no more than the padded sequences' squares. TRL already sorts samples of one sequence by length.
    """
    samples = batch.samples
    lengths = [len(each.prompt_ids) + len(each.response_ids) for sample in samples for each in sample.sequences]
    is_cheaper = sum(lengths) ** 2 <= len(lengths) * max(lengths) ** 2
    return batch._packs and len(lengths) > len(samples) and is_cheaper  # noqa: SLF001


def _padded(inputs: dict[str, torch.Tensor], multiple: int) -> dict[str, torch.Tensor]:
    """Pads the sequences on the right to a multiple of this many tokens."""
    padding = (0, -inputs["input_ids"].shape[1] % multiple)
    return inputs | {
        name: torch.nn.functional.pad(tensor, padding, value=_NO_LABEL if name == "labels" else 0)
        for name, tensor in inputs.items()
        if name not in _BY_IMAGE
    }


def _blank_image(like: Row, vision: Vision) -> Row:
    """Returns a filler that has the smallest image that the model takes."""
    image, ids = blank_image(vision)
    return replace(filler(like, ids, [image]), _vision=vision)
