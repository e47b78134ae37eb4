"""A run's settings, with their defaults and ranges. The larger sections have files of their own beside this one."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from rollout_service.config.engine import AnyEngineConfig, TransformersConfig, kinds_that
from rollout_service.config.functions import AgentConfig, EnvironmentConfig, FunctionConfig, PlayerConfig, RewardConfig
from rollout_service.config.prompts import EvaluationConfig, PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.values import Count, Listed, Natural, Number, Seconds, Section, refuse_bool

_Bytes = Annotated[ByteSize, BeforeValidator(refuse_bool), Field(gt=0)]


def _switch(value: object) -> object:
    """`true` turns a section on with its defaults, and `false` turns it off."""
    if isinstance(value, bool):
        return {} if value else None
    return value


class BatchConfig(Section):
    groups: Count = 32
    group_size: Count = 8
    max_staleness: Natural | None = 1
    max_queued: Count | None = None
    max_queued_bytes: _Bytes = ByteSize(4 * 2**30)

    @property
    def queue_limit(self) -> int:
        """Full batches that may wait. By default, as many as the staleness bound lets be made."""
        return self.max_queued or (4 if self.max_staleness is None else self.max_staleness + 1)


class BudgetConfig(Section):
    max_resubmissions: Natural | None = None
    on_exhausted: Literal["raise", "fill"] = "raise"
    max_failures_in_a_row: Count = 64
    stall_seconds: Seconds = 600


class SkippingConfig(Section):
    below: Annotated[Number, Field(ge=0, le=1)] = 0.25
    max_in_a_row: Annotated[Count, Field(le=255)] = 5  # a byte for each prompt counts them


class HistoryConfig(Section):
    max_bytes: _Bytes = ByteSize(20 * 2**30)
    tokens: bool = False


class WandbConfig(Section):
    """Arguments of `wandb.init`."""

    project: Annotated[str, Field(min_length=1)]
    entity: str | None = None
    name: str | None = None
    group: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _project_alone(cls, value: object) -> object:
        return {"project": value} if isinstance(value, str) else value


class HttpConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[Natural, Field(le=65535)] = 8080
    linger_seconds: Annotated[Number, Field(ge=0)] = 15


class Config(Section):
    """All the settings of one run."""

    model: Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]
    engine: AnyEngineConfig = TransformersConfig()
    prompts: Annotated[list[PromptsConfig], Listed, Field(min_length=1)]
    sampling: SamplingConfig = SamplingConfig()
    rewards: Annotated[list[RewardConfig], Listed] = []
    environment: Annotated[list[EnvironmentConfig], Listed] = []
    agent: Annotated[list[AgentConfig], Listed] = []
    parser: str | dict[str, Any] | None = None
    filters: Annotated[list[FunctionConfig], Listed] = []
    advantage: Literal["normalized", "mean", "leave_one_out", "none"] = "normalized"
    mask_truncated: bool = False
    batch: BatchConfig = BatchConfig()
    budget: BudgetConfig = BudgetConfig()
    evaluations: Annotated[list[EvaluationConfig], Listed] = []
    skipping: Annotated[SkippingConfig | None, BeforeValidator(_switch)] = None
    epochs: Count | None = None
    shuffle: bool = True
    seed: Natural = 0
    start_step: Natural = 0
    http: HttpConfig = HttpConfig()
    run_dir: Path | None = None
    history: Annotated[HistoryConfig | None, BeforeValidator(_switch)] = HistoryConfig()
    tensorboard: Path | None = None
    wandb: WandbConfig | None = None

    @property
    def max_resubmissions(self) -> int:
        # At 10% acceptance a batch needs 9 per group. The margin keeps a false alarm below one in a billion.
        given = self.budget.max_resubmissions
        return 20 * self.batch.groups + 200 if given is None else given

    @property
    def call_seconds(self) -> float:
        """For users' code that has no `timeout_seconds`, so that a call that hangs fails before the run stalls."""
        return min(60, self.budget.stall_seconds / 2)

    @property
    def silence_seconds(self) -> float:
        """For an actor's sign of life, so that one that has frozen is replaced before the run stalls."""
        return min(max(self.budget.stall_seconds / 3, 5), 30)

    @property
    def update_seconds(self) -> float:
        """For one load, pause or bucket of tensors. These take a while however fast the run is otherwise."""
        return max(self.budget.stall_seconds, 60)

    @property
    def players(self) -> list[PlayerConfig]:
        return [*self.environment, *self.agent]

    def player_of(self, source: str) -> PlayerConfig | None:
        """None for a set whose samples have one turn."""
        return next((player for player in self.players if player.applies_to(source)), None)

    def seconds_for(self, player: PlayerConfig) -> float:
        """For all of its own work in one episode."""
        return player.timeout_seconds or self.budget.stall_seconds / 2

    @model_validator(mode="after")
    def _every_set_is_scored(self) -> Self:
        scorers: list[RewardConfig | PlayerConfig] = [*self.rewards, *(each for each in self.players if each.function)]
        if not scorers:
            raise ValueError("rewards: this setting is required, unless an environment or an agent returns the reward")
        labels = [source.label for source in [*self.prompts, *self.evaluations]]
        for key in ("rewards", "environment", "agent"):
            for index, entry in enumerate(getattr(self, key)):
                if unknown := [name for name in entry.sets if name not in labels]:
                    raise ValueError(f"{key}.{index}.sets: there is no set {unknown[0]!r}, only {', '.join(labels)}")
        for label in labels:
            if not any(entry.applies_to(label) for entry in scorers):
                raise ValueError(f"rewards: none applies to the set {label!r}: add it to a reward's `sets`")
        return self

    @model_validator(mode="after")
    def _episodes_can_be_played(self) -> Self:
        if self.players and not self.engine.makes_tokens:
            key = "environment" if self.environment else "agent"
            kinds = kinds_that(lambda kind: kind.makes_tokens)
            raise ValueError(f"{key}: it takes turns in tokens, so engine.kind must be {kinds}")
        for source in [*self.prompts, *self.evaluations]:
            if sum(player.applies_to(source.label) for player in self.players) > 1:
                raise ValueError(f"The set {source.label!r} has several agents or environments: give each its `sets`")
            if isinstance(self.player_of(source.label), AgentConfig) and source.assistant_prefix:
                raise ValueError(f"The set {source.label!r} has an agent, which must write any assistant_prefix itself")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({source.weight is None for source in self.prompts}) > 1:
            raise ValueError("prompts: give every set a weight, or none")
        if self.sampling.args and self.engine.makes_tokens:
            raise ValueError(f"sampling.args is for engine.kind {kinds_that(lambda kind: not kind.makes_tokens)}")
        for key in ("prompts", "rewards", "evaluations"):
            labels = [entry.label for entry in getattr(self, key)]
            if twice := next((label for label in labels if labels.count(label) > 1), None):
                raise ValueError(f"{key}: two entries are called {twice!r}: give each a `name`")
        if self.engine.kv_cache_on_update == "keep" and self.batch.max_staleness == 0:
            raise ValueError(
                "engine.kv_cache_on_update: keep reuses the old weights' cache, so batch.max_staleness 0 "
                "would not be on-policy: use recompute"
            )
        if self.skipping and not self.filters:
            raise ValueError("skipping learns from what the filters reject, so it needs one, such as nonzero_std")
        if (self.tensorboard or self.wandb) and not self.history:
            raise ValueError("tensorboard and wandb are fed from the history, so history must be on")
        if self.sampling.top_k == 1:
            raise ValueError("sampling.top_k: 1 is greedy decoding with ill-defined log-probs: use temperature 0")
        return self
