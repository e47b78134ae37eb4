"""Checks that a LoRA adapter was trained on the full weights that the engines will put under it.

A PEFT model comes with two numbers for each frozen tensor: how many values it has, and their `sum_of_halves`.
A folder has only the name of its base.
"""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from rollout_service.errors import WeightsRefused
from rollout_service.model.files import cached_folder, has_weights, weight_files
from rollout_service.weights.format.files import THREADS, StoredTensor, sum_of_halves, tensors_in
from rollout_service.weights.format.layout import IN_A_LAYER, OF_THE_BASE, Layout

_UNQUANTIZED = ("F32", "BF16", "F16")
_FOUR_BIT_VALUES_IN_A_FLOAT = (4, 8)  # as bitsandbytes stores them for FSDP
# AWQ is missing, since it rescales the inputs of the layers that an adapter is on.
_QUANTIZED_COPY = re.compile(r"([-_.](fp8|nvfp4|int[48]|[48]bit|bnb|gptq|unsloth|dynamic|quantized))+$")
_WAY_OUT = "Start the service on that base, or send it first as a folder of full weights, or send merged weights."


class _Sums(NamedTuple):
    values: int
    total: int


class AdapterBase:
    """The full weights under the adapters: `folder`, or else `model`. Its methods block.

    Their files are read once, when first needed. `changed` tells whether they no longer hold what the engines have.
    """

    def __init__(self, model: str, layout: Layout, *, folder: str | None, changed: Callable[[], bool]) -> None:
        self._model = model
        self._changed = changed
        self._name = folder or model
        self._layout = layout
        self._same_names = {model}  # a trainer's model keeps the name that it started with, through any training

    def check_frozen(self, frozen: dict[str, StoredTensor]) -> None:
        """Raises `WeightsRefused` if the frozen tensors' sums, from an uploaded adapter, are not this base's."""
        sums = {}
        with safe_open(next(iter(frozen.values())).file, "numpy") as file:
            for name in frozen:
                values, total = file.get_tensor(name).sum(0).tolist()
                sums[name.removeprefix(OF_THE_BASE)] = _Sums(values, total)
        if difference := self._difference(sums):
            raise WeightsRefused(
                f"The adapter's frozen base is not {self._name}, which the engines have: {difference} differs, as "
                f"after merging another adapter. {_WAY_OUT}"
            )

    def check_named(self, name: str, where: str) -> None:
        """Raises `WeightsRefused` if the model that an adapter's config names as its base is known to be another."""
        theirs = _weights_of(name)
        if name in self._same_names or (theirs and theirs in map(_weights_of, (self._model, self._name))):
            return
        if theirs and self._sums:
            difference = self._difference(_sums_of(tensors_in(weight_files(theirs))))
        else:  # two hub ids can still be told apart
            on_the_hub = not any(each.startswith(("/", ".")) or os.path.exists(each) for each in (name, self._name))
            difference = "its name" if on_the_hub and _original_of(name) != _original_of(self._name) else None
        if difference:
            raise WeightsRefused(
                f"{where} was trained on {name}, by its base_model_name_or_path, and the engines have {self._name}: "
                f"{difference} differs. {_WAY_OUT}"
            )
        self._same_names.add(name)

    def _tensors(self) -> dict[str, StoredTensor]:
        if self._changed():
            raise WeightsRefused(
                f"The adapter's base cannot be compared with {self._name}, whose files have been changed. "
                "Restore them, or send the base as a folder of full weights first."
            )
        folder = _weights_of(self._name)
        tensors = tensors_in(weight_files(folder)) if folder else {}
        return {_key(name): each for name, each in tensors.items() if self._layout.is_essential(name)}

    @functools.cached_property
    def _sums(self) -> dict[str, _Sums]:
        return _sums_of(self._tensors())

    @functools.cached_property
    def _sums_as_float16(self) -> dict[str, _Sums]:
        return _sums_of(self._tensors(), through_float16=True)

    def _difference(self, sums: dict[str, _Sums]) -> str | None:
        """Names a tensor or a layer that differs by more than the rounding to the trainer's dtype."""
        theirs = {_key(name): each for name, each in sums.items() if self._layout.is_essential(name)}
        differing = _differing(theirs, self._sums)
        if differing:
            differing &= _differing(theirs, self._sums_as_float16)
        return min(differing, default=None)


def _differing(theirs: dict[str, _Sums], ours: dict[str, _Sums]) -> set[str]:
    """Returns the tensors whose sums differ, and the layers whose renamed or fused tensors differ in total.

    A layer is not compared if one side lacks some of its values.
    """
    differing = {
        name
        for name in theirs.keys() & ours.keys()
        if theirs[name] != ours[name]
        and all(theirs[name].values * packed != ours[name].values for packed in _FOUR_BIT_VALUES_IN_A_FLOAT)
    }
    values: dict[str, int] = defaultdict(int)
    totals: dict[str, int] = defaultdict(int)
    for sign, side, other in ((1, theirs, ours), (-1, ours, theirs)):
        for name in side.keys() - other.keys():
            part = ".".join(name.split(".")[:2]) if name.startswith("layers.") else "what is outside the layers"
            values[part] += sign * side[name].values
            totals[part] += sign * side[name].total
    return differing | {part for part in values if totals[part] and not values[part]}


def _sums_of(tensors: dict[str, StoredTensor], *, through_float16: bool = False) -> dict[str, _Sums]:
    """Sums each stored tensor but the quantized ones, for which a trainer holds other numbers."""
    floats = {name: each for name, each in tensors.items() if each.dtype in _UNQUANTIZED}
    with ThreadPoolExecutor(THREADS) as threads:
        totals = threads.map(functools.partial(sum_of_halves, through_float16=through_float16), floats.values())
        return {name: _Sums(math.prod(floats[name].shape), total) for name, total in zip(floats, totals, strict=True)}


def _key(name: str) -> str:
    """Drops the prefix of a layer's tensor, which differs between memory and disk."""
    match = IN_A_LAYER.fullmatch(name)
    return match["path"] if match else name


def _original_of(hub_id: str) -> str:
    """The name that a model shares with its mirrors and its quantized copies."""
    return _QUANTIZED_COPY.sub("", Path(hub_id.lower()).name)


def _weights_of(model: str) -> Path | None:
    """The folder of a model's weights, if this machine has them. Nothing is downloaded."""
    folder = Path(model) if os.path.isdir(model) else cached_folder(model, "config.json")
    return folder.resolve() if folder and has_weights(folder) else None
