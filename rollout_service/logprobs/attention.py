"""Has a transformers model attend along a tree of tokens, through its interfaces for masks and attention.

The tree travels as the attention mask. Gradient checkpointing saves that, so a layer that is run again in the backward
pass gets its own micro-batch's tree, and a hook on each attention module then selects our attention once more. The
hooks stay on the model, and do nothing in any other call.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rollout_service.errors import InvalidRequest
from rollout_service.logprobs.kernels import Scoring, TreeAttention

_NAME = "rollout_tree"


class _ForwardCall:
    """One call of a model on a tree."""

    def __init__(self, depths: Tensor, implementation: str | None) -> None:
        self.attention = TreeAttention(depths)
        self.implementation = implementation  # the model's own
        self.attended = 0  # layers


class _TreeMask:
    """What a layer gets in place of a mask. It is no dataclass, since FSDP would copy one."""

    def __init__(self, call: _ForwardCall, window: int | None) -> None:
        self.call = call
        self.window = window
        self.is_replayed = False

    def __getitem__(self, _rows: object) -> "_TreeMask":
        return self  # Gemma 4 cuts its masks to the tokens whose logits are wanted, which here are all


_current: ContextVar[_ForwardCall] = ContextVar("call on a tree")


@contextlib.contextmanager
def tree_attention(model: Any, depths: Tensor) -> Iterator[None]:
    """Within this context, the model takes one row of tokens in depth-first order, and each sees only its ancestors."""
    decoder = model.get_decoder()
    config = decoder.config
    for module in decoder.modules():
        if type(module).__name__.endswith("Attention") and _select not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_select, with_kwargs=True)
            module.register_forward_hook(_deselect, with_kwargs=True, always_call=True)
    call = _ForwardCall(depths, config._attn_implementation)
    token = _current.set(call)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = call.implementation
        _current.reset(token)
    if call.attended != config.num_hidden_layers:
        raise InvalidRequest(
            f"Only {call.attended} of the model's {config.num_hidden_layers} layers went through transformers' "
            "attention interface, so its sequences may have seen each other. Has its attention been patched?"
        )


def _mask(*, local_size: int | None = None, **_: Any) -> _TreeMask:
    # The window is taken from here, since some models pass their attention none, and others one that they do not use.
    return _TreeMask(_current.get(), local_size)


def _mask_among(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _TreeMask | None:
    return next((each for each in (*arguments, *keywords.values()) if isinstance(each, _TreeMask)), None)


def _select(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if (mask := _mask_among(arguments, keywords)) and module.config._attn_implementation != _NAME:
        mask.is_replayed = True
        module.config._attn_implementation = _NAME


def _deselect(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], _output: Any) -> None:
    if (mask := _mask_among(arguments, keywords)) and mask.is_replayed:
        mask.is_replayed = False
        module.config._attn_implementation = mask.call.implementation


def _attention(
    _module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _TreeMask,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise InvalidRequest(
            "The model has dropout in its attention, so its log-probs would not be the engine's. "
            "Call model.eval(), or set the dropout to 0 in its config."
        )
    call = attention_mask.call
    call.attended += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale=scale, window=attention_mask.window, softcap=softcap)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return call.attention(query, key, value, scoring, s_aux)[None], None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
