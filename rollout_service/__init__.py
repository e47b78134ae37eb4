"""The rollout layer for RL post-training. Importing it loads neither Ray nor torch. See docs/api.md."""

from rollout_service import filters, rewards
from rollout_service.client.asynchronous import AsyncClient, connect_async
from rollout_service.client.batch import Batch
from rollout_service.client.launch import launch
from rollout_service.client.sync import Client, connect
from rollout_service.errors import (
    BatchTimeout,
    ClientSuperseded,
    ConfigError,
    EngineFailed,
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
from rollout_service.records import Evaluation, Group, Label, Sample, Status, Verdict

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
    "InvalidRequest",
    "Label",
    "PromptsExhausted",
    "ResubmissionBudgetExceeded",
    "RolloutError",
    "RolloutStalled",
    "Sample",
    "ServiceUnavailable",
    "Status",
    "StepGone",
    "StorageError",
    "Verdict",
    "WeightsNeeded",
    "WeightsRefused",
    "connect",
    "connect_async",
    "filters",
    "launch",
    "rewards",
]
