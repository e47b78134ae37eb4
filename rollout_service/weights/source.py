"""What a trainer hands over: a model or named tensors, maybe wrapped or sharded, and maybe a LoRA adapter."""

import inspect
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rollout_service.errors import InvalidRequest, WeightsRefused

Named = tuple[str, torch.Tensor]
# What DDP, torch.compile, activation checkpointing and FSDP put into names.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OF_AN_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save)\.(?:(?P<adapter>[^.]+)\.(?=weight$|bias$))?")
_FORMS = "Weights are a folder, a model, or pairs of name and tensor such as model.named_parameters()."


@dataclass(frozen=True)
class Source:
    """`tensors` is a list if they can be held at no cost, and so be read twice."""

    tensors: list[Named] | Iterator[Named]
    adapter_config: dict[str, Any] | None = None  # set if they are a LoRA adapter's

    @property
    def sharded(self) -> bool:
        return isinstance(self.tensors, list) and any(isinstance(tensor, DTensor) for _, tensor in self.tensors)


def source_of(weights: object) -> Source:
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
    elif first[0].startswith("base_model.") or _OF_AN_ADAPTER.search(first[0]):
        held = [_copied_if_of_an_adapter(*each) for each in tensors]
    else:  # a generator may make each tensor as it goes, or reuse one buffer for all
        return Source(tensors)
    return _adapter_in(held, model) if any(_OF_AN_ADAPTER.search(name) for name, _ in held) else Source(held)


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


def _copied_if_of_an_adapter(name: str, tensor: torch.Tensor) -> Named:
    """The frozen weights are not sent, so they need not be kept."""
    kept = tensor.requires_grad or _OF_AN_ADAPTER.search(name)
    return name, tensor.clone() if kept else tensor.new_empty(0)


def _adapter_in(tensors: list[Named], model: torch.nn.Module | None) -> Source:
    """Under the names that PEFT saves."""
    holders = [each for each in model.modules() if hasattr(each, "peft_config")] if model is not None else []
    active = _active_adapter(tensors, model)
    has_the_base = any(".base_layer.weight" in name for name, _ in tensors)
    chosen = []
    for name, tensor in tensors:
        match = _OF_AN_ADAPTER.search(name)
        if match and match["adapter"] in (active, None):
            start, end = match.span("adapter")
            chosen.append((name[:start] + name[end + 1 :] if match["adapter"] else name, tensor))
        elif not match and (tensor.requires_grad or not has_the_base):
            raise WeightsRefused(f"{name} is trained beside the LoRA adapter. Freeze it, or send merged weights.")
    if holders:
        holder: Any = holders[0]
        return Source(chosen, holder.peft_config[active].to_dict())
    ranks = [len(tensor) for name, tensor in chosen if ".lora_A." in name]
    leaves = {name.split(".lora_")[0].rpartition(".")[2] for name, _ in chosen}
    return Source(chosen, {"peft_type": "LORA", "r": max(ranks, default=1), "target_modules": sorted(leaves)})


def _active_adapter(tensors: list[Named], model: torch.nn.Module | None) -> str | None:
    names = {match["adapter"] for name, _ in tensors if (match := _OF_AN_ADAPTER.search(name))} - {None}
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "lora_A")] if model is not None else []
    if layers:
        names = set(layers[0].active_adapters)
    if len(names) > 1:
        raise WeightsRefused(f"There are several adapters: {', '.join(sorted(names))}. Pass a model with one active.")
    return next(iter(names), None)
