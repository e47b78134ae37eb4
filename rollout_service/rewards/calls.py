"""What a worker sends to a reward's process."""

from typing import Any

from msgspec import Struct

from rollout_service.records import Ids


class RewardSample(Struct, array_like=True):
    """One sample, for a reward. Arrays are left out unless the function takes them."""

    completion: str
    finish_reason: str
    version: int = 0
    prompt_ids: Ids | None = None
    response_ids: Ids | None = None
    tensors: dict[str, Any] = {}


class RewardCall(Struct, array_like=True):
    row: bytes
    source: str
    attempts: list[RewardSample]
