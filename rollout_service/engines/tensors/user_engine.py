"""Loads a user's engine class, calls it, and checks what it gives. docs/engines.md describes the protocol."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.engines.responses import Output
from rollout_service.errors import ConfigError, shorten
from rollout_service.records import RESERVED_NAMES, Array
from rollout_service.usercode.loading import check_call, resolve, wanted_of

ARGS_VARIABLE = "_ROLLOUT_ENGINE_ARGS"  # engine.args may have secrets, which a command line would show
OFFERED = ("prompt", "answer", "metadata", "seed")


class UserEngine:
    """An instance of the user's class at the import path `kind`, made with `args`. Raises `ConfigError`."""

    def __init__(self, kind: str, model: str, args: dict[str, Any]) -> None:
        entry = FunctionConfig(function=kind, args=args)
        engine_class = resolve(entry, {})
        check_call(engine_class, entry, model)
        for name in ("generate", "load"):
            method = getattr(engine_class, name, None)
            if not callable(method) or inspect.iscoroutinefunction(method):
                raise ConfigError(f"{entry.label} needs a method {name}, which is not async.")
        self.instance = engine_class(model, **args)
        self._wanted = wanted_of(self.instance.generate, OFFERED)

    def generate(self, row: wire.Row, seed: int, args: dict[str, Any]) -> Output:
        values = {"prompt": row.prompt, "answer": row.answer, "metadata": row.metadata, "seed": seed}
        return _output_of(self.instance.generate(**{name: values[name] for name in self._wanted}, **args))


def _output_of(result: object) -> Output:
    if not isinstance(result, Mapping) or "logprobs" not in result:
        raise TypeError(f"generate returned {shorten(repr(result), 80)}, where a dict with logprobs is expected")
    values = dict(result)
    text = values.pop("text", "")
    finish_reason = values.pop("finish_reason", "stop")
    if not isinstance(text, str) or finish_reason not in ("stop", "length"):
        raise TypeError("generate's text must be a string, and its finish_reason 'stop' or 'length'")
    tensors = {str(name): _as_array(name, value) for name, value in values.items()}
    logprobs = tensors.pop("logprobs")
    if logprobs.dtype != np.float32 or logprobs.ndim != 1 or not len(logprobs):
        raise TypeError(f"logprobs must be float32, one for each step, but are {logprobs.dtype} {list(logprobs.shape)}")
    if taken := sorted(tensors.keys() & RESERVED_NAMES):
        raise TypeError(f"a tensor may not be called {taken[0]!r}, since a batch has its own")
    return Output(logprobs=logprobs, tensors=tensors, text=text, finish_reason=finish_reason)


def _as_array(name: str, value: Any) -> Array:
    """Copies a tensor or an array into NumPy. It refuses lists and plain numbers, which would be cast silently."""
    if type(value).__module__.startswith("torch"):
        import torch

        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return np.ndarray(tuple(value.shape), wire.dtype_of_torch(str(value.dtype).removeprefix("torch.")), data)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name} is a {type(value).__name__}, where a NumPy array or a torch tensor is expected")
    wire.dtype_name(value.dtype)  # which refuses an array that is not of numbers
    return np.array(value)
