"""Every setting, with its default and its range. docs/configuration.md explains them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | dict | Path) else value


def _switch(value: object) -> object:
    return {} if value is True else None if value is False else value


def engine_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("must not hold a key: put it in SGLANG_API_KEY or SGLANG_ADMIN_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://127.0.0.1:30000")
    return url.rstrip("/")


def _import_path(name: str) -> str:
    """slime and Miles write `package.module.name`."""
    return name if ":" in name or "/" in name or name.endswith(".py") else ":".join(name.rsplit(".", 1))


def _engine_kind(kind: str) -> str:
    if kind not in ("transformers", "sglang", "sglang_diffusion") and ":" not in _import_path(kind):
        raise ValueError("expected transformers, sglang, sglang_diffusion, or your own class as file.py:Name")
    return _import_path(kind)


Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Natural = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0, lt=2**31)]
Count = Annotated[Natural, Field(ge=1)]
Seconds = Annotated[Number, Field(gt=0)]
Listed = BeforeValidator(_listed)

_SET_BY_THE_SERVICE = {"host", "port", "model_path", "model", "api_key", "admin_api_key", "weight_version"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EngineConfig(Section):
    kind: Annotated[str, AfterValidator(_engine_kind)] = "transformers"
    replicas: Count = 1
    urls: Annotated[list[Annotated[str, AfterValidator(engine_url)]], Listed] = []
    observe_only: bool = False
    gpus_per_replica: Annotated[Number, Field(ge=0)] | None = None
    python: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    args: dict[str, Any] = {}
    concurrency: Count | None = None
    kv_cache_on_update: Literal["recompute", "keep"] = "recompute"
    start_seconds: Seconds = 1200
    gpu_wait_seconds: Annotated[Number, Field(ge=0)] = 60
    max_restarts: Natural = 10

    @property
    def count(self) -> int:
        return len(self.urls) or self.replicas

    @property
    def makes_tokens(self) -> bool:
        return self.kind in ("transformers", "sglang")

    @property
    def is_sglang(self) -> bool:
        return self.kind in ("sglang", "sglang_diffusion")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.observe_only and not (self.urls and self.kind == "sglang"):
            raise ValueError("observe_only is for attached servers: set kind to sglang, and give urls")
        if self.urls and self.replicas != 1:
            raise ValueError("give either replicas (started by the service) or urls (already running), not both")
        if (self.urls and not self.is_sglang) or (self.args and self.kind == "transformers"):
            raise ValueError("urls and args are for SGLang servers: set engine.kind to sglang")
        if self.dtype != "auto" and not self.makes_tokens:
            raise ValueError("dtype is for transformers and sglang: give this engine's own option in args")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls names a server twice")
        gpus = self.gpus_per_replica or 0
        if gpus > 1 and (self.kind == "transformers" or gpus % 1):
            raise ValueError("gpus_per_replica above 1 needs kind sglang and a whole number")
        taken = {key.strip("-").replace("-", "_") for key in self.args} & _SET_BY_THE_SERVICE
        if taken and self.is_sglang:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        return self


class PromptsConfig(Section):
    path: Path | None = None
    task: Literal["arithmetic", "letter_counting"] | None = None
    dataset: str | None = None
    reasoning_gym: str | None = None
    args: dict[str, Any] = {}
    limit: Count | None = None
    split: str | None = None
    name: str | None = None
    weight: Annotated[Number, Field(gt=0)] | None = None
    prompt_field: str = "prompt"
    answer_field: str | None = None
    template: str | None = None
    system_prompt: str | None = None
    assistant_prefix: str | None = None
    chat: bool | None = None
    chat_template_args: dict[str, Any] = {}
    max_tokens: Count | None = None

    @property
    def label(self) -> str:
        stem = Path(self.path or self.dataset or "").name.lstrip(".").split(".")[0]
        return self.name or self.task or self.reasoning_gym or stem or "prompts"

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.task, self.dataset, self.reasoning_gym)) != 1:
            raise ValueError(
                "give one of path (a file), task (arithmetic or letter_counting), dataset or reasoning_gym"
            )
        if self.path and self.split:
            raise ValueError("split is for tasks and datasets, not files")
        if not self.dataset and self.split not in (None, "train", "test"):
            raise ValueError("a task's split is train or test")
        if self.args and (self.path or self.task):
            raise ValueError("args are for a dataset or a reasoning_gym task")
        return self


class EvaluationConfig(PromptsConfig):
    samples: Count = 1
    temperature: Annotated[Number, Field(ge=0)] | None = None
    every: Count | None = None


class SamplingConfig(Section):
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Count | None, BeforeValidator(lambda k: None if k in (-1, 0) else k)] = None
    max_new_tokens: Count = 1024
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []
    stop_token_ids: list[Natural] = []
    args: dict[str, Any] = {}

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)


class FunctionConfig(Section):
    function: Annotated[str, AfterValidator(_import_path)]
    args: dict[str, Any] = {}
    timeout_seconds: Seconds | None = None

    @property
    def built_in(self) -> bool:
        return ":" not in self.function

    @property
    def label(self) -> str:
        return self.function.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value


class RewardConfig(FunctionConfig):
    name: str | None = None
    weight: Number = 1.0
    processes: Count = 4
    sets: Annotated[list[str], Listed] = []

    @property
    def label(self) -> str:
        return self.name or super().label

    def applies_to(self, source: str) -> bool:
        return not self.sets or source in self.sets


class EnvironmentConfig(FunctionConfig):
    max_turns: Count = 8
    max_tokens: Count | None = None
    processes: Count = 1


class BatchConfig(Section):
    groups: Count = 32
    group_size: Count = 8
    max_staleness: Natural | None = 1
    max_queued: Count | None = None
    max_queued_bytes: Annotated[ByteSize, BeforeValidator(_refuse_bool), Field(gt=0)] = ByteSize(4 * 2**30)

    @property
    def queue_limit(self) -> int:
        return self.max_queued or (4 if self.max_staleness is None else self.max_staleness + 1)


class BudgetConfig(Section):
    max_resubmissions: Natural | None = None
    on_exhausted: Literal["raise", "fill"] = "raise"
    max_failures_in_a_row: Count = 64
    stall_seconds: Seconds = 600


class SkippingConfig(Section):
    below: Annotated[Number, Field(ge=0, le=1)] = 0.25
    max_in_a_row: Annotated[Count, Field(le=255)] = 5


class HttpConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[Natural, Field(le=65535)] = 8080
    linger_seconds: Annotated[Number, Field(ge=0)] = 15


class Config(Section):
    model: Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]
    engine: EngineConfig = EngineConfig()
    prompts: Annotated[list[PromptsConfig], Listed, Field(min_length=1)]
    sampling: SamplingConfig = SamplingConfig()
    rewards: Annotated[list[RewardConfig], Listed] = []
    environment: EnvironmentConfig | None = None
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
    def environment_seconds(self) -> float:
        return (self.environment and self.environment.timeout_seconds) or self.budget.stall_seconds / 2

    @model_validator(mode="after")
    def _every_set_is_scored(self) -> Self:
        if not self.rewards and not self.environment:
            raise ValueError("rewards: this setting is required, unless an environment gives the reward")
        labels = [source.label for source in [*self.prompts, *self.evaluations]]
        for index, reward in enumerate(self.rewards):
            if unknown := [name for name in reward.sets if name not in labels]:
                raise ValueError(f"rewards.{index}.sets: there is no set {unknown[0]!r}, only {', '.join(labels)}")
        for label in () if self.environment else labels:
            if not any(reward.applies_to(label) for reward in self.rewards):
                raise ValueError(f"rewards: none applies to the set {label!r}: add it to a reward's `sets`")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({source.weight is None for source in self.prompts}) > 1:
            raise ValueError("prompts: give every set a weight, or none")
        if self.environment and not self.engine.makes_tokens:
            raise ValueError("environment: it takes turns in tokens, so engine.kind must be transformers or sglang")
        if self.sampling.args and self.engine.makes_tokens:
            raise ValueError("sampling.args is for sglang_diffusion and for your own engines")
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
        if self.sampling.top_k == 1:
            raise ValueError("sampling.top_k: 1 is greedy decoding with ill-defined log-probs: use temperature 0")
        return self
