"""Converts a transformers model's tensors from their form in memory to the checkpoint's, which engines read.

transformers fuses a MoE model's experts as it loads them, and renames the parts of a multimodal one.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

from rollout_service.errors import WeightsRefused
from rollout_service.weights.format.layout import Layout, is_published_transposed


def _transformers_converts() -> bool:
    """Whether the trainer uses transformers 5.8 or later, which can revert its own conversions."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and [int(part) for part in transformers.__version__.split(".")[:2]] >= [5, 8]


def save_for_engines(model: Any, tensors: dict[str, Any], folder: Path, **options: object) -> None:
    """Calls `save_pretrained` with these tensors, in the layout of the family's published checkpoints."""
    config = model.config.to_dict()
    transposed = {name: each.mT for name, each in tensors.items() if is_published_transposed(name, config)}
    if transposed and _transformers_converts():
        model.save_pretrained(folder, state_dict=tensors | transposed, save_original_format=False, **options)
    else:
        model.save_pretrained(folder, state_dict=tensors, **options)


class Converter:
    """Gives a trainer's tensors the checkpoint's names and shapes, which it learns from an empty copy of the model."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def convert(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the checkpoint's tensors for one of the trainer's. An unknown one is left for `Layout` to refuse."""
        if self._layout.shape_of(name) == tuple(tensor.shape) or not _transformers_converts():
            return {name: tensor}
        from transformers.core_model_loading import revert_weight_conversion

        for model, shapes in self._empty_models:
            if name not in shapes:
                continue
            if tensor.shape != shapes[name]:
                raise WeightsRefused(
                    f"The update: {name} has the shape {list(tensor.shape)}, not {list(shapes[name])}."
                )
            if is_published_transposed(name, self._layout.config):
                return {name: tensor.mT}
            return dict(revert_weight_conversion(model, {name: tensor}))
        return {name: tensor}

    @functools.cached_property
    def _empty_models(self) -> list[tuple[Any, dict[str, torch.Size]]]:
        """An empty model, with its shapes, for each way that trainers load it: as a language model, or whole."""
        import transformers

        settings = self._layout.config
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            return []
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(dict(settings))
        models = []
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
            if type(config) in auto._model_mapping:
                with torch.device("meta"):
                    model = auto.from_config(config)
                if self._layout.shapes:
                    model._weight_conversions = self._conversions_used(model)
                models.append((model, {name: tensor.shape for name, tensor in model.state_dict().items()}))
        return models

    def _conversions_used(self, model: Any) -> list[Any]:
        """The conversions that `from_pretrained` would apply to this checkpoint, out of all that its family has."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        for name in self._layout.shapes:
            loading.rename_source_key(name, renamings, converters)
        return [each for each in conversions if each.was_used()]
