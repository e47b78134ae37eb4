"""What trainers and filters are given."""

from typing import Any, Literal, TypedDict

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
RESERVED_NAMES = frozenset(
    ("advantages", "attention_mask", "cu_seqlens", "group_ids", "loss_mask", "rewards", "versions")
)


class Sample(Struct, kw_only=True, eq=False):
    """One response. `logprobs`, `versions` and `loss_mask` have an entry for each token, or else for each step."""

    group_id: int
    prompt_ids: Ids
    response_ids: Ids
    logprobs: Floats
    versions: Ids
    loss_mask: NDArray[np.bool_]
    text: str
    finish_reason: FinishReason
    seed: int
    reward: float
    scores: dict[str, float]
    advantage: float = 0.0
    renormalized_logprobs: Floats | None = None
    tensors: dict[str, NDArray[Any]] = {}


class Group(Struct, kw_only=True, eq=False):
    """The samples of one prompt. `rejected_for` marks a group that a filter turned down."""

    group_id: int
    prompt_id: str
    source: str
    epoch: int
    prompt: str | list[Message]
    answer: Any
    metadata: dict[str, Any]
    samples: list[Sample]
    rejected_for: str | None = None

    def __repr__(self) -> str:
        rewards = [sample.reward for sample in self.samples]
        return f"Group(group_id={self.group_id}, prompt_id={self.prompt_id!r}, rewards={rewards})"


class Verdict(Struct, frozen=True):
    """A filter's answer, with the reason that a rejection is counted under."""

    keep: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.keep


class BatchStats(TypedDict):
    """Figures for a batch's own groups, and for those that were dropped in its place in the order of admission."""

    reward_before_filter: float
    reward_after_filter: float
    acceptance_rate: float
    rejected: dict[str, int]
    failed: int
    mean_response_tokens: float
    mean_rejected_response_tokens: float | None
    max_staleness: int


class Label(Struct, frozen=True):
    """Weights that the trainer has given the engines itself, named by the `weight_version` that they now report."""

    text: str


class Evaluation(Struct, frozen=True):
    name: str
    version: int
    prompts: int
    failed: int
    mean_reward: float
    pass_at_k: dict[int, float]
    rewards: list[list[float]] = []  # by prompt and sample; only in the answer of `evaluate`


class Status(Struct, frozen=True):
    """Where the run stands. `next_step` is the first step that has not been acknowledged."""

    next_step: int
    version: int
    ready_batches: int
    groups: dict[str, int]
    evaluations: list[Evaluation]
    batch_groups: int
    group_size: int
    max_staleness: int | None
    temperature: float
