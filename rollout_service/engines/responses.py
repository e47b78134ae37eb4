"""What a worker asks of any kind of engine, and what it gets."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout_service.config.schema import SamplingConfig
from rollout_service.records import FinishReason, Floats, Ids


class Interrupted(Exception):
    """The request was called back before its end."""


@dataclass(slots=True)
class Response:
    """Log-probs and versions are for each token, or for each step where there are no tokens."""

    ids: Ids
    logprobs: Floats
    renormalized: Floats | None
    versions: Ids
    oldest: int  # of the versions that an engine gave
    text: str
    finish_reason: FinishReason = "stop"
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Request:
    prompt_ids: Ids
    sampling: SamplingConfig
    seed: int
    lineage: int
    least_version: int
    row: bytes = b""
    begun: Response | None = None  # the tokens so far, from any engine
    interrupted: bool = False

    @property
    def made(self) -> int:
        return len(self.begun.ids) if self.begun else 0


class Sampler(Protocol):
    async def sample(self, request: Request) -> Response:
        """Raises `Refusal` if the request is at fault, and `EngineFault` otherwise."""

    def interrupt(self, request: Request) -> None:
        """Has `sample` raise `Interrupted` soon, if the engine can stop halfway. It may be called again."""


def joined(parts: list[Response]) -> Response:
    if len(parts) == 1:
        return parts[0]
    renormalized = [part.renormalized for part in parts if part.renormalized is not None]
    return Response(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.logprobs for part in parts]),
        np.concatenate(renormalized) if len(renormalized) == len(parts) else None,
        np.concatenate([part.versions for part in parts]),
        min(part.oldest for part in parts),
        "".join(part.text for part in parts),
        parts[-1].finish_reason,
    )
