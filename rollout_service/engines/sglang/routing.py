"""The experts that SGLang routed a request's tokens to."""

import numpy as np

from rollout_service.engines.errors import EngineFault
from rollout_service.model.experts import ExpertLayout
from rollout_service.records import Array

_ON_THE_WIRE = np.dtype("<u4")  # SGLang's int32, read so that a negative number is out of range too


def routing_in(data: bytes, rows: int, layout: ExpertLayout) -> Array:
    """As `[rows, layers, top k]`. The reply has no shape, so its size is all that can show a misunderstanding."""
    shape = (rows, layout.layers, layout.top_k)
    if len(data) != rows * layout.layers * layout.top_k * _ON_THE_WIRE.itemsize:
        raise EngineFault(f"it gave {len(data)} bytes of routed experts, where int32 of the shape {shape} are due")
    routing = np.frombuffer(data, _ON_THE_WIRE).reshape(shape)
    if routing.max() >= layout.experts:
        raise EngineFault(f"it routed a token to an expert that is not among the model's {layout.experts}")
    return routing.astype(layout.dtype)
