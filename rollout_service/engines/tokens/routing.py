"""The experts that a server routed a request's tokens to."""

import numpy as np

from rollout_service.engines.errors import EngineFault
from rollout_service.model.architecture import ExpertLayout
from rollout_service.records import Array

_ON_THE_WIRE = np.dtype("<u4")  # int32, read so that a negative number is out of range too
_MAX_ZEROS_BY_CHANCE = 256  # with one expert for each token, a short reply may truly have only expert 0


def routing_in(data: bytes, rows: int, layout: ExpertLayout, advice: str = "") -> Array:
    """Reads a reply's routing as `[rows, layers, top k]`. Raises `EngineFault` if it cannot be the model's."""
    shape = (rows, layout.layers, layout.top_k)
    if len(data) != rows * layout.layers * layout.top_k * _ON_THE_WIRE.itemsize:
        raise EngineFault(f"it gave {len(data)} bytes of routed experts, where int32 of the shape {shape} are due")
    routing = np.frombuffer(data, _ON_THE_WIRE).reshape(shape)
    if routing.max() >= layout.experts:
        raise EngineFault(f"it routed a token to an expert that is not among the model's {layout.experts}")
    compact = routing.astype(layout.dtype)
    _check_recorded(compact, layout, advice)
    return compact


def _check_recorded(routing: Array, layout: ExpertLayout, advice: str) -> None:
    """Raises unless each token has distinct experts in every layer that is not dense. A dense layer is all zeros."""
    choices = np.ascontiguousarray(routing.transpose(2, 0, 1))  # comparing whole planes is faster than sorting rows
    routed_layers = np.asarray(choices.any(axis=(0, 1)))
    if not routed_layers.any() and (len(choices) > 1 or routing.size > _MAX_ZEROS_BY_CHANCE):
        raise EngineFault(f"it gave expert 0 for every token, so it records no routing. {advice}")
    unrecorded = [layer for layer in layout.routed_layers if not routed_layers[layer]]
    if unrecorded and len(choices) > 1:  # with one expert for each token, a layer may truly have only expert 0
        raise EngineFault(f"it recorded no routing in layer {unrecorded[0]}, which is not dense. {advice}")
    for index in range(1, len(choices)):
        if ((choices[:index] == choices[index]).any(axis=(0, 1)) & routed_layers).any():
            raise EngineFault(f"it routed a token to the same expert twice, so it missed some routing. {advice}")
