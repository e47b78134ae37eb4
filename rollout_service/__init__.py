"""The rollout layer for RL post-training. Importing it loads only msgspec and NumPy. See docs/reference/api.md."""

import importlib
from typing import TYPE_CHECKING

from rollout_service.client.asynchronous import AsyncClient, connect_async
from rollout_service.client.batch import Batch
from rollout_service.client.launch import launch
from rollout_service.client.sync import Client, connect
from rollout_service.errors import (
    BatchTimeout,
    ClientSuperseded,
    ConfigError,
    EngineFailed,
    InfrastructureError,
    InvalidRequest,
    PromptsExhausted,
    ResubmissionBudgetExceeded,
    RolloutError,
    RolloutStalled,
    ServiceUnavailable,
    StepGone,
    StorageError,
    WeightsNeeded,
    WeightsRefused,
)
from rollout_service.installation import why_unavailable
from rollout_service.records import Evaluation, Group, Label, Sample, Status, TokenSequence, Verdict

if TYPE_CHECKING:
    from rollout_service import filters, rewards
    from rollout_service.history.reader import RunHistory, open_run
    from rollout_service.logprobs.forward import token_logprobs

__all__ = [
    "AsyncClient",
    "Batch",
    "BatchTimeout",
    "Client",
    "ClientSuperseded",
    "ConfigError",
    "EngineFailed",
    "Evaluation",
    "Group",
    "InfrastructureError",
    "InvalidRequest",
    "Label",
    "PromptsExhausted",
    "ResubmissionBudgetExceeded",
    "RolloutError",
    "RolloutStalled",
    "RunHistory",
    "Sample",
    "ServiceUnavailable",
    "Status",
    "StepGone",
    "StorageError",
    "TokenSequence",
    "Verdict",
    "WeightsNeeded",
    "WeightsRefused",
    "connect",
    "connect_async",
    "filters",
    "launch",
    "open_run",
    "rewards",
    "token_logprobs",
]


def __getattr__(name: str) -> object:
    """Imports some public names on first use, since they need libraries that a trainer's environment may lack."""
    if name == "token_logprobs":
        return importlib.import_module(f"{__name__}.logprobs.forward").token_logprobs
    if name not in ("filters", "rewards", "RunHistory", "open_run"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if lack := why_unavailable(f"{__name__}.{name}"):
        raise ImportError(lack)
    if name in ("filters", "rewards"):
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.history.reader"), name)
