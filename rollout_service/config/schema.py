"""Every setting, with its default and its range. docs/configuration.md explains them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | dict | Path) else value


def _switch(value: object) -> object:
    return {} if value is True else None if value is False else value


def _engine_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("must not hold a key: put it in SGLANG_API_KEY or SGLANG_ADMIN_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://127.0.0.1:30000")
    return url.rstrip("/")


Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Natural = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0, lt=2**31)]
Count = Annotated[Natural, Field(ge=1)]
Seconds = Annotated[Number, Field(gt=0)]
Listed = BeforeValidator(_listed)

_SET_BY_THE_SERVICE = {"host", "port", "model_path", "model", "api_key", "admin_api_key", "weight_version"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EngineConfig(Section):
    kind: Literal["transformers", "sglang"] = "transformers"
    replicas: Count = 1
    urls: Annotated[list[Annotated[str, AfterValidator(_engine_url)]], Listed] = []
    gpus_per_replica: Annotated[Number, Field(ge=0)] | None = None
    python: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    args: dict[str, Any] = {}
    concurrency: Count | None = None
    kv_cache_on_update: Literal["recompute", "keep"] = "recompute"
    start_seconds: Seconds = 1200
    max_restarts: Natural = 10

    @property
    def count(self) -> int:
        return len(self.urls) or self.replicas

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.urls and self.replicas != 1:
            raise ValueError("give either replicas (started by the service) or urls (already running), not both")
        if (self.urls or self.args) and self.kind != "sglang":
            raise ValueError("urls and args are for SGLang servers: set engine.kind to sglang")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls names a server twice")
        gpus = self.gpus_per_replica or 0
        if gpus > 1 and (self.kind == "transformers" or gpus % 1):
            raise ValueError("gpus_per_replica above 1 needs kind sglang and a whole number")
        if taken := {key.strip("-").replace("-", "_") for key in self.args} & _SET_BY_THE_SERVICE:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        return self


class PromptsConfig(Section):
    path: Path | None = None
    task: Literal["arithmetic", "letter_counting"] | None = None
    limit: Count | None = None
    split: Literal["train", "test"] | None = None
    name: str | None = None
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
        return self.name or self.task or (self.path.name.lstrip(".").split(".")[0] if self.path else "") or "prompts"

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.task is None):
            raise ValueError("give either path (a file) or task (arithmetic or letter_counting)")
        if self.path and self.split:
            raise ValueError("split is for generated tasks, not files")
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

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)


class FunctionConfig(Section):
    function: str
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

    @property
    def label(self) -> str:
        return self.name or super().label


class BatchConfig(Section):
    groups: Count = 32
    group_size: Count = 8
    max_staleness: Natural | None = 1
    max_queued: Count | None = None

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
    rewards: Annotated[list[RewardConfig], Listed, Field(min_length=1)]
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
