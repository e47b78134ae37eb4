"""The `engine` section: a union of one class for each kind, tagged by `kind`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_validator

from rollout_service.config.values import Count, Listed, Natural, Number, Seconds, Section, import_path

DEFAULT_KIND = "transformers"
_OWN_CLASS = "your own class"  # the tag of every kind that is an import path
_SET_BY_THE_SERVICE = {"host", "port", "model_path", "model", "api_key", "admin_api_key", "weight_version"}
_FOR_SOME_KINDS = ("observe_only", "urls", "args", "dtype", "lora", "seeds", "renormalized_logprobs")


def engine_url(url: str) -> str:
    """A server's address, without a closing slash. Raises `ValueError`."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("must not hold a key: put it in SGLANG_API_KEY or SGLANG_ADMIN_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://127.0.0.1:30000")
    return url.rstrip("/")


class LoraConfig(Section):
    """Makes room in each engine for PEFT adapters."""

    max_rank: Count
    target_modules: Annotated[list[str], Listed] = []  # by default, as `weights/adapters.py` chooses
    alpha: Annotated[Number, Field(gt=0)] | None = None  # for tensors that come without their adapter's config


class EngineConfig(Section):
    """The keys of every kind. A key that only a new kind needs is a field of that kind's class."""

    makes_tokens: ClassVar[bool] = False  # or else tensors, from prompts that are not tokenized
    takes: ClassVar[set[str]] = set()  # those of `_FOR_SOME_KINDS` that may leave their defaults
    spans_gpus: ClassVar[bool] = False  # whether one engine can use several

    kind: str = DEFAULT_KIND
    replicas: Count = 1
    urls: Annotated[list[Annotated[str, AfterValidator(engine_url)]], Listed] = []
    observe_only: bool = False
    gpus_per_replica: Annotated[Number, Field(ge=0)] | None = None
    python: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    args: dict[str, Any] = {}
    lora: LoraConfig | None = None
    seeds: bool = True  # whether SGLang is sent them
    renormalized_logprobs: bool = True  # whether SGLang is asked for them
    concurrency: Count | None = None
    kv_cache_on_update: Literal["recompute", "keep"] = "recompute"
    start_seconds: Seconds = 1200
    gpu_wait_seconds: Annotated[Number, Field(ge=0)] = 60
    max_restarts: Natural = 10

    @property
    def count(self) -> int:
        """The number of engines that a run starts with."""
        return len(self.urls) or self.replicas

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in _FOR_SOME_KINDS:
            self._check_takes(key)
        if self.observe_only and not self.urls:
            raise ValueError("observe_only is for attached servers: give urls")
        if self.urls and self.replicas != 1:
            raise ValueError("give either replicas (started by the service) or urls (already running), not both")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls names a server twice")
        gpus = self.gpus_per_replica or 0
        if gpus > 1 and not self.spans_gpus:
            raise ValueError(f"gpus_per_replica above 1 needs kind {kinds_that(lambda kind: kind.spans_gpus)}")
        if gpus > 1 and gpus % 1:
            raise ValueError("gpus_per_replica above 1 must be a whole number")
        return self

    def _check_takes(self, key: str) -> None:
        if key not in self.takes and getattr(self, key) != EngineConfig.model_fields[key].default:
            others = kinds_that(lambda kind: key in kind.takes)
            raise ValueError(f"{key} is not for this kind: remove it, or set engine.kind to {others}")


class TransformersConfig(EngineConfig):
    makes_tokens = True
    takes = {"dtype", "lora"}


class _SglangServerConfig(EngineConfig):
    spans_gpus = True

    @model_validator(mode="after")
    def _no_flag_of_the_service(self) -> Self:
        flags = {key.strip("-").replace("-", "_") for key in self.args}
        if taken := flags & _SET_BY_THE_SERVICE:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        return self


class SglangConfig(_SglangServerConfig):
    makes_tokens = True
    takes = {"observe_only", "urls", "args", "dtype", "lora", "seeds", "renormalized_logprobs"}


class DiffusionConfig(_SglangServerConfig):
    takes = {"urls", "args"}


class CustomConfig(EngineConfig):
    """`kind` names the user's class."""

    takes = {"args"}
    spans_gpus = True

    @field_validator("kind")
    @classmethod
    def _names_a_class(cls, kind: str) -> str:
        if ":" not in import_path(kind):
            built_in = ", ".join(tag for tag in KINDS if tag != _OWN_CLASS)
            raise ValueError(f"expected {built_in}, or your own class as file.py:Name")
        return import_path(kind)


KINDS: dict[str, type[EngineConfig]] = {
    "transformers": TransformersConfig,
    "sglang": SglangConfig,
    "sglang_diffusion": DiffusionConfig,
    _OWN_CLASS: CustomConfig,
}


def kinds_that(fit: Callable[[type[EngineConfig]], bool]) -> str:
    """For an error message."""
    return " or ".join(tag for tag, section in KINDS.items() if fit(section))


def _tag_of(section: object) -> str:
    """Pydantic asks this of settings that are not yet checked, and of a config that it writes."""
    kind = section.get("kind", DEFAULT_KIND) if isinstance(section, dict) else getattr(section, "kind", DEFAULT_KIND)
    return kind if isinstance(kind, str) and kind in KINDS else _OWN_CLASS


if TYPE_CHECKING:
    AnyEngineConfig = EngineConfig
else:
    _TAGGED = tuple(Annotated[section, Tag(tag)] for tag, section in KINDS.items())
    AnyEngineConfig = Annotated[Union[_TAGGED], Discriminator(_tag_of)]  # noqa: UP007
