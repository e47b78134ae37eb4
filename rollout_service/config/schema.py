"""A run's settings, with their defaults and ranges. The larger sections have files of their own beside this one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

from pydantic import BeforeValidator, ByteSize, Discriminator, Field, Tag, ValidationError, model_validator

from rollout_service.config.engines.base import EngineConfig, TransformersConfig
from rollout_service.config.engines.kinds import kind_of, kinds, kinds_that
from rollout_service.config.functions import AdvantageConfig, FunctionConfig, RewardConfig
from rollout_service.config.players import AgentConfig, EnvironmentConfig, PlayerConfig
from rollout_service.config.prompts import EvaluationConfig, PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.teachers import ModelName, TeacherConfig
from rollout_service.config.values import Count, Listed, Natural, Number, Seconds, Section, ShortSection, refuse_bool

_Bytes = Annotated[ByteSize, BeforeValidator(refuse_bool), Field(gt=0)]
if TYPE_CHECKING:
    _AnyEngine = EngineConfig
else:
    _TAGGED = tuple(Annotated[section, Tag(kind)] for kind, section in kinds().items())
    _AnyEngine = Annotated[Union[_TAGGED], Discriminator(kind_of)]  # noqa: UP007


def _switch(value: object) -> object:
    """Reads `true` as a section with its defaults, and `false` as no section."""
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
        """The most full batches that may wait. By default, as many as the staleness bound allows."""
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


class WandbConfig(ShortSection):
    """The `wandb` section, whose keys are arguments of `wandb.init`."""

    main_key = "project"
    project: Annotated[str, Field(min_length=1)]
    entity: str | None = None
    name: str | None = None
    group: str | None = None


class HttpConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[Natural, Field(le=65535)] = 8080
    linger_seconds: Annotated[Number, Field(ge=0)] = 15


class Config(Section):
    """All the settings of one run."""

    model: ModelName
    engine: _AnyEngine = TransformersConfig()
    prompts: Annotated[list[PromptsConfig], Listed, Field(min_length=1)]
    sampling: SamplingConfig = SamplingConfig()
    rewards: Annotated[list[RewardConfig], Listed] = []
    environment: Annotated[list[EnvironmentConfig], Listed] = []
    agent: Annotated[list[AgentConfig], Listed] = []
    parser: str | dict[str, Any] | None = None
    filters: Annotated[list[FunctionConfig], Listed] = []
    advantage: AdvantageConfig = AdvantageConfig()
    teachers: Annotated[list[TeacherConfig], Listed] = []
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
    temporary: bool = False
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
        """The default timeout of a call to users' code, so that a call that hangs fails before the run stalls."""
        return min(60, self.budget.stall_seconds / 2)

    @property
    def silence_seconds(self) -> float:
        """The longest that an actor may be silent, so that a frozen one is replaced before the run stalls."""
        return min(max(self.budget.stall_seconds / 3, 5), 30)

    @property
    def update_seconds(self) -> float:
        """The timeout of one load, pause or bucket of tensors, which take a while even in a fast run."""
        return max(self.budget.stall_seconds, 60)

    def sampling_of(self, source: PromptsConfig) -> SamplingConfig:
        """Returns the sampling settings of a prompt set or an evaluation."""
        return source.sampling_over(self.sampling)

    def sampling_in(self, label: str) -> SamplingConfig:
        """Returns the sampling settings of the prompt set with this name, or else of such an evaluation."""
        sources = [source for source in [*self.prompts, *self.evaluations] if source.label == label]
        return self.sampling_of(sources[0]) if sources else self.sampling

    @property
    def training_samplings(self) -> list[SamplingConfig]:
        """The sampling settings of each entry of `prompts`."""
        return [self.sampling_of(source) for source in self.prompts]

    @property
    def max_new_tokens(self) -> int:
        """The highest limit on a response's tokens in any training set."""
        return max(sampling.max_new_tokens for sampling in self.training_samplings)

    @property
    def temperature(self) -> float:
        """The temperature of the first training set. See `mixes_temperatures`."""
        return self.sampling_of(self.prompts[0]).temperature

    @property
    def mixes_temperatures(self) -> bool:
        """Whether a trainer must be told each sample's temperature."""
        return len({sampling.temperature for sampling in self.training_samplings}) > 1

    @property
    def draws_tokens(self) -> bool:
        """Whether any set has a temperature above 0."""
        return any(self.sampling_of(source).temperature for source in [*self.prompts, *self.evaluations])

    @property
    def routed_experts(self) -> bool:
        """Whether training samples carry their routed experts. All sets agree on that."""
        return self.sampling_of(self.prompts[0]).routed_experts

    @property
    def has_own_filter_or_advantage(self) -> bool:
        """Whether a complete group must go to another process, for its advantages or for a filter."""
        return not all(entry.built_in for entry in [self.advantage, *self.filters])

    def has_reward(self, source: str) -> bool:
        """Whether a reward, an environment or an agent scores the set, and not only teachers."""
        players = [each for each in self.players if each.gives_a_score]
        scorers: list[RewardConfig | PlayerConfig] = [*self.rewards, *players]
        return any(entry.applies_to(source) for entry in scorers)

    @property
    def players(self) -> list[EnvironmentConfig | AgentConfig]:
        return [*self.environment, *self.agent]

    @property
    def has_agent(self) -> bool:
        """Whether an agent plays a training set. An environment only adds to its history, so makes one sequence."""
        return any(agent.applies_to(source.label) for agent in self.agent for source in self.prompts)

    def player_of(self, source: str) -> PlayerConfig | None:
        """Returns the set's environment or agent, or None if its samples have one turn."""
        return next((player for player in self.players if player.applies_to(source)), None)

    @property
    def played_sets(self) -> set[str]:
        """The names of the prompt sets and evaluations that have an agent or an environment."""
        return {source.label for source in [*self.prompts, *self.evaluations] if self.player_of(source.label)}

    def seconds_for(self, player: PlayerConfig) -> float:
        """Returns the timeout for all of an environment's or agent's own work in one episode."""
        return player.timeout_seconds or self.budget.stall_seconds / 2

    @model_validator(mode="after")
    def _with_the_sets_rewards(self) -> Self:
        """Moves each set's own rewards into `rewards`, so that other code reads one list. Later checks see that."""
        sources = [*self.prompts, *self.evaluations]
        if not any(source.rewards for source in sources):
            return self
        own: dict[str, list[RewardConfig]] = {}
        for source in sources:
            if own.setdefault(source.label, source.rewards) != source.rewards:
                raise ValueError(f"Two sets are called {source.label!r}, but have other rewards: give each a `name`")
        # A shared reward that names no sets is for the sets that have no rewards of their own.
        others = [label for label, rewards in own.items() if not rewards]
        merged = [each.model_copy(update={"sets": each.sets or others}) for each in self.rewards if each.sets or others]
        merged += [each.model_copy(update={"sets": [label]}) for label, rewards in own.items() for each in rewards]
        update: dict[str, object] = {"rewards": merged}
        for key in ("prompts", "evaluations"):
            update[key] = [source.model_copy(update={"rewards": []}) for source in getattr(self, key)]
        return self.model_copy(update=update)

    @model_validator(mode="after")
    def _every_set_is_scored(self) -> Self:
        labels = [source.label for source in [*self.prompts, *self.evaluations]]
        for key in ("rewards", "environment", "agent"):
            for index, entry in enumerate(getattr(self, key)):
                if unknown := [name for name in entry.sets if name not in labels]:
                    raise ValueError(f"{key}.{index}.sets: there is no set {unknown[0]!r}, only {', '.join(labels)}")
        if not self.teachers and not any(map(self.has_reward, labels)):
            raise ValueError(
                "rewards: this setting is required, unless an environment or an agent returns the reward, "
                "or there are teachers"
            )
        for source in [*self.evaluations] if self.teachers else [*self.prompts, *self.evaluations]:
            if not self.has_reward(source.label):
                raise ValueError(f"rewards: none applies to the set {source.label!r}: add it to a reward's `sets`")
        for label in labels:
            _refuse_a_name_twice("rewards", [entry.label for entry in self.rewards if entry.applies_to(label)])
        return self

    @model_validator(mode="after")
    def _teachers_can_be_served(self) -> Self:
        if self.teachers and not self.engine.makes_tokens:
            able = kinds_that(lambda kind: kind.makes_tokens)
            raise ValueError(f"teachers: they score tokens, so engine.kind must be {able}")
        for index, teacher in enumerate(self.teachers):
            try:
                teacher.engine_beside(self.engine)
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("engine.kind", "kind")
                raise ValueError(f"teachers.{index}: {cause}") from None
            if any(reward.label == teacher.kl_score for reward in self.rewards):
                raise ValueError(f"teachers.{index}: its score {teacher.kl_score} has the name of a reward: rename one")
        _refuse_a_name_twice("teachers", [teacher.name for teacher in self.teachers])
        return self

    @model_validator(mode="after")
    def _sampling_can_be_done(self) -> Self:
        samplings = {"sampling": self.sampling}
        for key in ("prompts", "evaluations"):
            samplings |= {f"{key}.{index}.sampling": each.sampling for index, each in enumerate(getattr(self, key))}
        for where, sampling in samplings.items():
            if sampling.args and self.engine.makes_tokens:
                raise ValueError(f"{where}.args is for engine.kind {kinds_that(lambda kind: not kind.makes_tokens)}")
            if sampling.top_k == 1:
                raise ValueError(f"{where}.top_k: 1 is greedy decoding with ill-defined log-probs: use temperature 0")
        if len({sampling.routed_experts for sampling in self.training_samplings}) > 1:
            raise ValueError("sampling.routed_experts: a batch mixes the sets, so turn it on for all, or for none")
        if self.routed_experts and not self.engine.gives_routed_experts:
            able = kinds_that(lambda kind: kind.gives_routed_experts)
            raise ValueError(f"sampling.routed_experts is for engine.kind {able}")
        self.engine.check_sampling(self.training_samplings, [self.sampling_of(each) for each in self.evaluations])
        return self

    @model_validator(mode="after")
    def _episodes_can_be_played(self) -> Self:
        if self.players and not self.engine.makes_tokens:
            key = "environment" if self.environment else "agent"
            able = kinds_that(lambda kind: kind.makes_tokens)
            raise ValueError(f"{key}: it takes turns in tokens, so engine.kind must be {able}")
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
        if all(source.weight == 0 for source in self.prompts):
            raise ValueError("prompts: every weight is 0, so no prompt would be drawn")
        for key in ("prompts", "evaluations"):
            _refuse_a_name_twice(key, [entry.label for entry in getattr(self, key)])
        if self.engine.kv_cache_on_update == "keep" and self.batch.max_staleness == 0:
            raise ValueError(
                "engine.kv_cache_on_update: keep reuses the old weights' cache, so batch.max_staleness 0 "
                "would not be on-policy: use recompute"
            )
        if self.skipping and not self.filters:
            raise ValueError("skipping learns from what the filters reject, so it needs one, such as nonzero_std")
        if self.temporary and self.run_dir:
            raise ValueError("temporary: such a run is deleted when it ends, so it takes no run_dir: remove one")
        if (self.tensorboard or self.wandb) and not self.history:
            raise ValueError("tensorboard and wandb are fed from the history, so history must be on")
        return self


def _refuse_a_name_twice(key: str, names: list[str]) -> None:
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{key}: two entries are called {twice!r}: give each a `name`")
