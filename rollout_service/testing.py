"""A contract test for an engine of one's own. Call it from any test runner."""

from collections.abc import Mapping
from typing import Any

from rollout_service import wire
from rollout_service.engines.custom.user_engine import Output, UserEngine

__all__ = ["check_engine"]


def check_engine(
    kind: str,
    model: str,
    other_weights: str,
    prompt: Any,
    *,
    answer: Any = None,
    metadata: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
    sampling_args: Mapping[str, Any] | None = None,
) -> None:
    """Raises `AssertionError` if the class breaks the protocol. `other_weights` is a folder unlike `model`."""
    engine = UserEngine(kind, str(model), dict(args or {}))
    row = wire.Row(prompt, answer, dict(metadata or {}))

    def sample(seed: int) -> bytes:
        try:
            output = engine.generate(row, seed, dict(sampling_args or {}))
        except TypeError as error:
            raise AssertionError(str(error)) from error
        _require(_is_finite(output), "generate gave a log-prob that is not finite")
        return wire.encode(output)

    first = sample(1)
    other_seed = sample(2**31 - 1)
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


def _is_finite(output: Output) -> bool:
    return bool((abs(output.logprobs) < float("inf")).all())


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)
