"""The entries of `teachers`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollout_service.config.engines.base import EngineConfig, EngineUrls
from rollout_service.config.engines.kinds import kinds
from rollout_service.config.values import Count, Number, Seconds, Section
from rollout_service.records import teacher_column

ModelName = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]
# An attached server may be shared, so it is only observed, and needs no admin key.
_ATTACHABLE = [kind for kind, section in kinds().items() if "observe_only" in section.takes]
if TYPE_CHECKING:
    _TokenKind = str
else:
    _TokenKind = Literal[tuple(kind for kind, section in kinds().items() if section.makes_tokens)]


class TeacherConfig(Section):
    """A model that scores the tokens of accepted groups. The keys from `kind` on are as in `engine`."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]
    model: ModelName | None = None
    timeout_seconds: Seconds | None = None
    concurrency: Count = 4  # groups, for each replica
    kind: _TokenKind | None = None
    urls: EngineUrls = []
    replicas: Count = 1
    gpus_per_replica: Annotated[Number, Field(ge=0)] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    args: dict[str, Any] = {}
    python: str | None = None

    @property
    def column(self) -> str:
        """The name of the teacher's log-probs, in `per_token` and in `to_torch()`."""
        return teacher_column(self.name)

    @property
    def kl_score(self) -> str:
        """The name of a sample's score that estimates the reverse KL to this teacher."""
        return f"{self.name}_kl"

    def engine_beside(self, policy: EngineConfig) -> EngineConfig:
        """Returns its servers' settings: the policy's kind, interpreter and timeouts, but not the policy's flags."""
        kind = self.kind or (_ATTACHABLE[0] if self.urls and policy.kind not in _ATTACHABLE else policy.kind)
        own = self.model_dump(include={"urls", "replicas", "gpus_per_replica", "dtype", "args"})
        shared = policy.model_dump(include={"start_seconds", "gpu_wait_seconds", "max_restarts"})
        python = self.python or (policy.python if kind == policy.kind else None)
        chosen = {"kind": kind, "python": python, "observe_only": bool(self.urls)}
        return kinds()[kind].model_validate(own | shared | chosen)

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not self.model and not self.urls:
            raise ValueError("give model (the service starts it) or urls (servers that are running)")
        if self.urls and self.kind and self.kind not in _ATTACHABLE:
            raise ValueError(f"urls are those of servers of the kind {' or '.join(_ATTACHABLE)}: remove kind")
        if self.name == "renormalized":
            raise ValueError(f"a batch has its own {self.column}: choose another name")
        return self
