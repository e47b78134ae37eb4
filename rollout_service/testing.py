"""A contract test for an engine of one's own. Call it from any test runner."""

from collections.abc import Mapping

import numpy as np

from rollout_service import wire
from rollout_service.engines.tensors.user_engine import UserEngine
from rollout_service.records import Message

__all__ = ["check_engine"]
_LARGEST_SEED = 2**31 - 1


def check_engine(
    kind: str,
    model: str,
    other_weights: str,
    prompt: str | list[Message],
    *,
    answer: object = None,
    metadata: Mapping[str, object] | None = None,
    args: Mapping[str, object] | None = None,
    sampling_args: Mapping[str, object] | None = None,
) -> None:
    """Raises `AssertionError` if the engine class `kind` breaks the protocol.

    `other_weights` is a folder whose weights differ from those of `model`.
    """
    engine = UserEngine(kind, str(model), dict(args or {}))
    row = wire.Row(prompt, answer, dict(metadata or {}))

    def sample(seed: int) -> bytes:
        try:
            output = engine.generate(row, seed, dict(sampling_args or {}))
        except TypeError as error:
            raise AssertionError(str(error)) from error
        _require(bool(np.isfinite(output.logprobs).all()), "generate gave a log-prob that is not finite")
        return wire.encode(output)

    first = sample(1)
    other_seed = sample(_LARGEST_SEED)
    _require(first != other_seed, "two seeds gave the same sample, so a group would be all clones")
    _require(first == sample(1), "one seed gave two samples: draw all randomness from `seed`")
    engine.instance.load(str(other_weights))
    _require(first != sample(1), "loading other weights changed nothing, so versions would be false")
    engine.instance.load(str(model))
    _require(first == sample(1), "loading `model` again did not bring back its samples")
    try:
        engine.instance.load(f"{other_weights}/missing")
    except Exception:
        return
    raise AssertionError("load accepted a folder that does not exist")


def _require(condition: bool, otherwise: str) -> None:
    """Raises `AssertionError` unless the condition holds, even under `python -O`."""
    if not condition:
        raise AssertionError(otherwise)
