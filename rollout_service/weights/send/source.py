"""Reads what a trainer hands over: a model or named tensors, maybe wrapped or sharded, or a LoRA adapter."""

import inspect
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from rollout_service.errors import InvalidRequest, WeightsRefused
from rollout_service.weights.format.layout import OF_THE_BASE

Named = tuple[str, torch.Tensor]
# What DDP, torch.compile, activation checkpointing and FSDP put into names.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OF_AN_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save)\.(?:(?P<adapter>[^.]+)\.(?=weight$|bias$))?")
_UNQUANTIZED = (torch.float32, torch.bfloat16, torch.float16)
_SUMMED_AT_ONCE = 2**24  # values, of which torch makes an int64 copy
_FORMS = "Weights are a folder, a model, or pairs of name and tensor such as model.named_parameters()."


@dataclass(frozen=True)
class Source:
    """The named tensors of one update. They are a list if holding them costs nothing, and can then be read twice."""

    tensors: list[Named] | Iterator[Named]
    adapter_config: dict[str, Any] | None = None  # set if they are a LoRA adapter's, with the sums of its base

    @property
    def sharded(self) -> bool:
        return isinstance(self.tensors, list) and any(isinstance(tensor, DTensor) for _, tensor in self.tensors)


def adapter_source(tensors: Iterable[Named], config: dict[str, Any]) -> Source:
    """Returns a LoRA adapter whose model is not at hand, with its PEFT config. `tensors` may have its base too."""
    return replace(_adapter_in(map(_named, tensors), None), adapter_config=config)


def source_of(weights: object) -> Source:
    if isinstance(weights, Source):
        return weights
    model = _model_behind(weights)
    if isinstance(weights, torch.nn.Module):
        weights = {name: value for name, value in weights.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    if isinstance(weights, Mapping):
        weights = weights.items()
    if not isinstance(weights, Iterable):
        raise InvalidRequest(_FORMS)
    pairs = map(_named, weights)
    first = next(pairs, None)
    if not first:
        raise InvalidRequest("There are no tensors to send. Was the iterator used up already?")
    tensors = itertools.chain([first], pairs)
    if model is not None or isinstance(weights, Collection) or isinstance(first[1], DTensor):
        held = list(tensors)
        return _adapter_in(held, model) if any(_OF_AN_ADAPTER.search(name) for name, _ in held) else Source(held)
    if first[0].startswith("base_model.") or _OF_AN_ADAPTER.search(first[0]):
        return _adapter_in(tensors, model)
    return Source(tensors)  # a generator may make each tensor as it goes, or reuse one buffer for all


def _model_behind(weights: object) -> torch.nn.Module | None:
    if isinstance(weights, torch.nn.Module):
        return weights
    if inspect.isgenerator(weights) and weights.gi_code is torch.nn.Module.named_parameters.__code__:
        return inspect.getgeneratorlocals(weights).get("self")
    return None


def _named(item: object) -> Named:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], torch.Tensor)):
        raise InvalidRequest(_FORMS)
    if item[1].is_meta:
        raise InvalidRequest(f"{item[0]} has no values: it is on the meta device.")
    return _WRAPPERS.sub("", str(item[0])), item[1]


def _adapter_in(given: Iterable[Named], model: torch.nn.Module | None) -> Source:
    """Returns the adapter under the names that PEFT saves. Of the frozen weights, only their sums are sent."""
    holders = [each for each in model.modules() if hasattr(each, "peft_config")] if model is not None else []
    factors = []
    frozen = {}
    for name, tensor in given:
        if _OF_AN_ADAPTER.search(name):
            factors.append((name, tensor.detach().clone()))  # a generator may reuse its buffer
        elif tensor.requires_grad:
            raise _trained_beside(name)
        else:
            frozen[name] = _sums_of(tensor) if tensor.dtype in _UNQUANTIZED else None
    if not factors:
        raise WeightsRefused("These tensors have PEFT's names, but no LoRA adapter. Send merged weights.")
    if frozen and not any(".base_layer." in name for name in frozen):
        raise _trained_beside(next(iter(frozen)))
    active = _active_adapter(factors, model)
    chosen = []
    for name, tensor in factors:
        match = _OF_AN_ADAPTER.search(name)
        if match and match["adapter"] in (active, None):
            start, end = match.span("adapter")
            chosen.append((name[:start] + name[end + 1 :] if match["adapter"] else name, tensor))
    base = [
        (OF_THE_BASE + name.removeprefix("base_model.model.").replace(".base_layer.", "."), sums)
        for name, sums in frozen.items()
        if sums is not None
    ]
    if holders:
        holder: Any = holders[0]
        return Source(chosen + base, holder.peft_config[active].to_dict())
    ranks = [len(tensor) for name, tensor in chosen if ".lora_A." in name]
    leaves = {name.split(".lora_")[0].rpartition(".")[2] for name, _ in chosen}
    return Source(chosen + base, {"peft_type": "LORA", "r": max(ranks, default=1), "target_modules": sorted(leaves)})


def _trained_beside(name: str) -> WeightsRefused:
    return WeightsRefused(f"{name} is trained beside the LoRA adapter. Freeze it, or send merged weights.")


def _sums_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a row for each shard: its number of values, and `sum_of_halves` of them. No weights are gathered."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    parts = local.detach().reshape(-1).split(_SUMMED_AT_ONCE)
    total = torch.stack([part.to(torch.bfloat16).view(torch.int16).sum() for part in parts]).sum()
    sums = torch.stack([torch.full_like(total, local.numel()), total])[None]
    if not isinstance(tensor, DTensor):
        return sums
    placements = [each if each.is_replicate() else Shard(0) for each in tensor.placements]
    return DTensor.from_local(sums, tensor.device_mesh, placements)


def _active_adapter(tensors: list[Named], model: torch.nn.Module | None) -> str | None:
    names = {match["adapter"] for name, _ in tensors if (match := _OF_AN_ADAPTER.search(name))} - {None}
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "lora_A")] if model is not None else []
    if layers and layers[0].disable_adapters:
        raise WeightsRefused("The model's adapter is switched off, and engines would apply it. Switch it on first.")
    if layers:
        names = set(layers[0].active_adapters)
    if len(names) > 1:
        raise WeightsRefused(f"There are several adapters: {', '.join(sorted(names))}. Pass a model with one active.")
    return next(iter(names), None)
