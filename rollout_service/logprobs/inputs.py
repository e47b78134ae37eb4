"""Turns padded, packed or shared tensors into a model's inputs: one row that is a tree, or a row for each sequence."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rollout_service.errors import InvalidRequest
from rollout_service.records import ROUTING, TOKEN_INDEX

_NEEDED = ("input_ids", "position_ids", "loss_mask")


class ModelInputs(NamedTuple):
    """One call of a model. `predictors` and `routing` count its tokens through all rows."""

    arguments: dict[str, Tensor]
    predictors: Tensor  # for each scored token, the token before it
    targets: Tensor  # and its own id
    routing: Tensor | None


class TokenLayout:
    """The tokens of a batch's tensors, in any of their three forms.

    The *unique* tokens are those of `input_ids`, less any padding. Their positions alone give the tree: a token's
    parent is the last one before it whose position is one less.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        if not isinstance(tensors, Mapping):
            raise InvalidRequest(f"token_logprobs needs the dict of to_torch or micro_batches, not {tensors!r:.60}.")
        if lacking := [name for name in _NEEDED if name not in tensors]:
            raise InvalidRequest(f"token_logprobs needs {lacking[0]!r} among the tensors.")
        self._tensors = tensors
        ids = tensors["input_ids"]
        mask = tensors["loss_mask"].bool()
        if TOKEN_INDEX not in tensors and mask.shape != ids.shape:
            raise InvalidRequest(f"token_logprobs needs {TOKEN_INDEX!r} among tensors that share prefixes.")
        is_real = (
            tensors["attention_mask"].bool() if "attention_mask" in tensors else torch.ones_like(ids, dtype=torch.bool)
        )
        self._unique = is_real.flatten().nonzero()[:, 0]
        self._positions = tensors["position_ids"].reshape(-1, ids.numel())[:, self._unique]  # with images, four rows
        self.depths = self._positions[0]
        steps = self.depths.diff(prepend=self.depths.new_tensor([-1]))
        begins_row = (self._unique // ids.shape[1]).diff(prepend=self._unique.new_tensor([-1])) > 0
        if (steps > 1).any() or self.depths[begins_row].any():
            raise InvalidRequest("token_logprobs needs whole sequences, whose position_ids count up from 0.")
        # Which entries of `loss_mask` are tokens, and for each of those, its index among the unique ones.
        present = torch.ones_like(mask) if TOKEN_INDEX in tensors else is_real
        self._index = (
            tensors[TOKEN_INDEX][0] if TOKEN_INDEX in tensors else torch.arange(len(self.depths), device=ids.device)
        )
        is_first = self.depths[self._index] == 0
        self._starts = is_first.nonzero()[:, 0]
        self.lengths = self._starts.diff(append=self._starts.new_tensor([len(self._index)]))
        is_scored = mask[present] & ~is_first  # nothing predicts a sequence's first token
        self.scored = torch.zeros_like(mask).masked_scatter(present, is_scored)
        self._scored = is_scored.nonzero()[:, 0]

    def as_tree(self) -> ModelInputs:
        """Returns one row with each unique token once, for `tree_attention`."""
        everything = torch.arange(len(self.depths), device=self.depths.device)[None]
        arguments = {"position_ids": self.depths[None]}
        if "pixel_values" in self._tensors:
            arguments = {name: self._tensors[name] for name in ("pixel_values", "image_grid_thw")}
            arguments["position_ids"] = self._positions[:, None]
        return self._inputs(everything, self._index[self._scored - 1], arguments)

    def as_rows(self) -> ModelInputs:
        """Returns a row for each sequence, which is right for any causal model. No real token sees the padding."""
        columns = torch.arange(int(self.lengths.max()), device=self.lengths.device)
        is_real = columns < self.lengths[:, None]
        tokens = self._index[self._starts[:, None] + columns * is_real]  # padded with the first, which is no image's
        arguments = {}
        if "pixel_values" in self._tensors:
            arguments = self._images_of(tokens.flatten())
            arguments["position_ids"] = self._positions[:, tokens]
            arguments["position_ids"][0] = columns  # or transformers would take the row for a packed one
        return self._inputs(tokens, is_real.flatten().nonzero()[self._scored - 1, 0], arguments)

    def _inputs(self, tokens: Tensor, predictors: Tensor, arguments: dict[str, Tensor]) -> ModelInputs:
        """Completes the inputs of a call that reads these unique tokens."""
        arguments["input_ids"] = self._at("input_ids", tokens)
        if "pixel_values" in arguments:
            arguments["mm_token_type_ids"] = self._at("mm_token_type_ids", tokens)
        return ModelInputs(
            arguments=arguments,
            predictors=predictors,
            targets=self._at("input_ids", self._index[self._scored]),
            routing=self._at(ROUTING, tokens.flatten()) if ROUTING in self._tensors else None,
        )

    def _at(self, name: str, tokens: Tensor) -> Tensor:
        return self._tensors[name].flatten(0, 1)[self._unique[tokens]]

    def _images_of(self, tokens: Tensor) -> dict[str, Tensor]:
        """Returns the images among these unique tokens, a shared one as often as it occurs."""
        pixels = self._tensors["pixel_values"]
        grids = self._tensors["image_grid_thw"]
        image_tokens = self._tensors["mm_token_type_ids"].flatten()[self._unique].nonzero()[:, 0]
        patches = grids.prod(1)
        first_tokens = image_tokens[(patches.cumsum(0) - patches) // (len(pixels) // len(image_tokens))]
        shown = torch.searchsorted(first_tokens, tokens[torch.isin(tokens, first_tokens)])
        by_image = pixels.split(patches.tolist())
        return {"pixel_values": torch.cat([by_image[each] for each in shown.tolist()]), "image_grid_thw": grids[shown]}
