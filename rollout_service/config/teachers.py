"""The entries of `teachers`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollout_service.config.engines.base import KINDS, EngineConfig, EngineUrls
from rollout_service.config.values import Count, Number, Seconds, Section

ModelName = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]
_TAKEN_NAMES = ("renormalized",)  # a batch has `renormalized_logprobs` of its own


class TeacherConfig(Section):
    """A model that scores the tokens of accepted groups. The keys from `kind` on are as in `engine`."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]
    model: ModelName | None = None
    timeout_seconds: Seconds | None = None
    concurrency: Count = 4  # groups, for each replica
    kind: Literal["sglang", "transformers"] | None = None
    urls: EngineUrls = []
    replicas: Count = 1
    gpus_per_replica: Annotated[Number, Field(ge=0)] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    args: dict[str, Any] = {}
    python: str | None = None

    @property
    def column(self) -> str:
        """The name of its log-probs, in `per_token` and in `to_torch()`."""
        return f"{self.name}_logprobs"

    @property
    def kl_score(self) -> str:
        """The name of a sample's score that estimates the reverse KL to this teacher."""
        return f"{self.name}_kl"

    def engine_beside(self, policy: EngineConfig) -> EngineConfig:
        """Its servers' settings. It has the policy's kind, interpreter and deadlines, but not its flags."""
        kind = self.kind or ("sglang" if self.urls else policy.kind)
        own = self.model_dump(include={"urls", "replicas", "gpus_per_replica", "dtype", "args"})
        shared = policy.model_dump(include={"start_seconds", "gpu_wait_seconds", "max_restarts"})
        python = self.python or (policy.python if kind == policy.kind else None)
        # An attached server may be shared, so it is only observed, and needs no admin key.
        return KINDS[kind].model_validate(
            own | shared | {"kind": kind, "python": python, "observe_only": bool(self.urls)}
        )

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not self.model and not self.urls:
            raise ValueError("give model (the service starts it) or urls (SGLang servers that are running)")
        if self.urls and self.kind == "transformers":
            raise ValueError("urls are those of SGLang servers: remove kind")
        if self.name in _TAKEN_NAMES:
            raise ValueError(f"a batch has its own {self.column}: choose another name")
        return self
