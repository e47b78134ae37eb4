"""The records that trainers and filters are given: samples, groups, evaluations and the run's status."""

import statistics
from typing import Any, Generic, Literal, TypedDict, TypeVar

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from rollout_service.images.vision import Vision

T = TypeVar("T")
Array = NDArray[Any]  # of any numeric dtype
Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Tensors = dict[str, Array]
Columns = dict[str, Array]  # each is as long as the response, and may have further dimensions
Message = dict[str, Any]
Metrics = dict[str, float]
FinishReason = Literal["stop", "length"]
SampleAdvantage = float | list[float]  # one number, or one for each of the model's turns
ERROR_NOTE = "error"  # the name in `Sample.notes` of what went wrong in a sample that was scored all the same
EVALUATION_COUNTS = ("prompts", "failed", "skipped", "episode_errors")  # which stand beside its figures
NO_VERSION = -1  # of a token that the model did not make
RENORMALIZED = "renormalized_logprobs"
TEMPERATURES = "temperatures"  # a column that samples have only if the prompt sets differ in theirs
ROUTING = "routed_experts"
TOKEN_INDEX = "token_index"  # where each token stands in `input_ids`, if prefixes are shared
# Keys of `Batch.to_torch` that an engine may not give a tensor of its own.
RESERVED_NAMES = frozenset(
    ("advantages", "attention_mask", "cu_seqlens", "group_ids", "loss_mask", "rewards", "versions")
)


class TokenSequence(Struct, kw_only=True, eq=False):
    """Tokens that were sampled in one context. From `response_ids` to `per_token`, all are as long as the response.

    `routed_experts` is `[prompt + response - 1, layers, top k]`: row i is the routing with token i as the input.
    `images` are PNG files, in the order of their tokens.
    """

    prompt_ids: Ids
    response_ids: Ids
    logprobs: Floats
    versions: Ids
    loss_mask: NDArray[np.bool_]
    per_token: Columns = {}
    routed_experts: Array | None = None
    images: list[bytes] = []


class _OfLastSequence(Generic[T]):
    """A property of `Sample` that reads and sets the field of the same name in its last sequence."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sample: "Sample | None", _owner: type | None = None) -> T:
        value: Any = self if sample is None else getattr(sample.sequences[-1], self._name)
        return value  # type: ignore[no-any-return]

    def __set__(self, sample: "Sample", value: T) -> None:
        setattr(sample.sequences[-1], self._name, value)


class Sample(Struct, kw_only=True, eq=False):
    """One scored response or episode. Train on all of its `sequences`: most samples have only one.

    `logprobs`, `versions` and `loss_mask` have an entry for each token, or for each step of an engine that makes
    tensors. If there are `turn_advantages`, those are what to train on, and `advantage` is only their mean.
    """

    group_id: int
    sequences: list[TokenSequence]
    text: str
    finish_reason: FinishReason
    seed: int
    reward: float
    scores: dict[str, float]
    advantage: float = 0.0
    tensors: Tensors = {}
    messages: list[Message] = []
    notes: dict[str, str] = {}
    # For each turn of an episode: the index of its sequence, and where it starts and stops in that one's response.
    turn_spans: list[tuple[int, int, int]] = []
    turn_rewards: list[float] = []  # if an environment gave any with an observation
    turn_advantages: list[float] = []  # if the `advantage` function gave a value for each turn

    prompt_ids = _OfLastSequence[Ids]()
    response_ids = _OfLastSequence[Ids]()
    logprobs = _OfLastSequence[Floats]()
    versions = _OfLastSequence[Ids]()
    loss_mask = _OfLastSequence[NDArray[np.bool_]]()
    routed_experts = _OfLastSequence[Array | None]()
    images = _OfLastSequence[list[bytes]]()

    @property
    def renormalized_logprobs(self) -> Floats | None:
        """The last sequence's log-probs after top-p and top-k, or None if they were not recorded."""
        return self.sequences[-1].per_token.get(RENORMALIZED)

    @renormalized_logprobs.setter
    def renormalized_logprobs(self, values: Floats | None) -> None:
        last = self.sequences[-1]
        last.per_token = {name: column for name, column in last.per_token.items() if name != RENORMALIZED}
        if values is not None:
            last.per_token[RENORMALIZED] = values

    @property
    def turns(self) -> int:
        """The number of the model's turns."""
        return len(self.turn_spans) or 1


def teacher_column(name: str) -> str:
    """Returns the name of a teacher's log-probs, in `per_token` and in `to_torch()`."""
    return f"{name}_logprobs"


def split_advantage(advantage: SampleAdvantage) -> tuple[float, list[float]]:
    """Returns a sample's `advantage` and its `turn_advantages`, from one number or one for each turn."""
    return (statistics.fmean(advantage), advantage) if isinstance(advantage, list) else (advantage, [])


def shared_names(columns: list[Columns]) -> list[str]:
    """Returns the names of the columns that all of these sequences have."""
    return [name for name in columns[0] if all(name in each for each in columns)]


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
    _vision: Vision | None = field(default=None, name="vision")  # if it has images, or its batch has

    def __repr__(self) -> str:
        rewards = [sample.reward for sample in self.samples]
        return f"Group(group_id={self.group_id}, prompt_id={self.prompt_id!r}, rewards={rewards})"


def vision_among(groups: list[Group]) -> Vision | None:
    """Returns the model's settings for images, or None if these groups' batch has no image."""
    return next(filter(None, (group._vision for group in groups)), None)  # noqa: SLF001


class Verdict(Struct, frozen=True):
    """A filter's answer, with the reason that a rejection is counted under."""

    keep: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.keep


class BatchStats(TypedDict):
    """The figures of one batch: of its own groups, and of the rejected and failed ones that it reports."""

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
    """A held-out set's result on one version of the weights.

    `prompts` counts those that were scored, which with `failed` and `skipped` make up the set. The figures cover the
    whole set. A prompt that was not scored does not pass, and has the reward 0, or the lowest of any sample if that is
    lower.
    """

    name: str
    version: int
    prompts: int
    failed: int
    mean_reward: float
    pass_at_k: dict[int, float]
    # Only the answer of `evaluate` has these two, with the scored prompts in the set's order.
    rewards: list[list[float]] = []  # by prompt and sample
    prompt_ids: list[str] = []  # such as `test:17`
    skipped: int = 0  # prompts that are too long, or cannot be used
    episode_errors: int = 0  # samples that were scored after an error, such as a time-out


def unscored_reward(rewards: list[list[float]]) -> float:
    """Returns the reward that an evaluation counts for a failed or skipped prompt, so that neither ever helps."""
    return min([0.0, *map(min, rewards)])


class Status(Struct, frozen=True):
    """A snapshot of the run's progress and settings. `next_step` is the first step that is not acknowledged."""

    next_step: int
    version: int
    ready_batches: int
    groups: dict[str, int]
    evaluations: list[Evaluation]
    batch_groups: int
    group_size: int
    max_staleness: int | None
    temperature: float  # of the first training set, as are the next two
    top_p: float
    top_k: int | None
    max_new_tokens: int
    mixes_temperatures: bool
    advantage: str  # a built-in rule's name, or that of the user's function, as `file.py:name`
    has_agent: bool  # whether one plays a training set. Only then may a sample have several sequences
    images: bool  # whether a batch may have any, from its prompts or from tools
    routed_experts: bool
    teachers: list[str]
    filters: list[str]
    evaluation_sets: list[str]
    prompts: int  # the rows of all training sets
