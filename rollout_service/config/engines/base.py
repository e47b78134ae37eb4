"""The `engine` section: a union of one class for each kind, tagged by `kind`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from rollout_service.config.engines.sglang_flags import (
    Parallelism,
    context_length,
    flags_in_file,
    model_overrides,
    named_flags,
    plain_name,
    size_of,
)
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


EngineUrls = Annotated[list[Annotated[str, AfterValidator(engine_url)]], Listed]


def _gpu_numbers(value: object) -> object:
    """A number alone could mean one GPU or so many."""
    if isinstance(value, int | str):
        raise ValueError("expected a list of the GPUs' numbers, such as [4, 5, 6, 7]")
    return [] if value is None else value


class LoraConfig(Section):
    """Makes room in each engine for PEFT adapters."""

    max_rank: Count
    target_modules: Annotated[list[str], Listed] = []  # by default, as `weights/format/adapters.py` chooses
    alpha: Annotated[Number, Field(gt=0)] | None = None  # for tensors that come without their adapter's config


class EngineConfig(Section):
    """The keys of every kind. A key that only a new kind needs is a field of that kind's class."""

    makes_tokens: ClassVar[bool] = False  # or else tensors, from prompts that are not tokenized
    takes: ClassVar[set[str]] = set()  # those of `_FOR_SOME_KINDS` that may leave their defaults
    spans_gpus: ClassVar[bool] = False  # whether one engine can use several

    kind: str = DEFAULT_KIND
    replicas: Count = 1
    urls: EngineUrls = []
    observe_only: bool = False
    gpus: Annotated[list[Natural], BeforeValidator(_gpu_numbers)] = []  # the machine's own numbers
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

    @property
    def gpus_wanted(self) -> float:
        """For each engine, where there are GPUs."""
        if self.urls:
            return 0
        if self.gpus_per_replica is not None:
            return self.gpus_per_replica
        return 0 if self.args.get("device") == "cpu" else self._gpus_by_args()

    @property
    def gpus_needed(self) -> int:
        """For all replicas. A share of a GPU cannot be made up from two."""
        if 0 < self.gpus_wanted < 1:
            return math.ceil(self.replicas / int(1 / self.gpus_wanted + 1e-9))
        return self.replicas * int(self.gpus_wanted)

    @property
    def flags(self) -> dict[str, Any]:
        """Those of SGLang's language server, each under its main name. Other kinds have none."""
        return {}

    def _gpus_by_args(self) -> int:
        return 1

    def _check_args(self) -> None:
        """A kind raises `ValueError` here for what it cannot use."""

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
        self._check_args()
        if self.gpus:
            self._check_gpus()
        return self

    def _check_gpus(self) -> None:
        if self.urls:
            raise ValueError("gpus is for engines that the service starts, and urls are already running: remove one")
        if len(set(self.gpus)) < len(self.gpus):
            raise ValueError("gpus names a GPU twice: for two engines on each, set gpus_per_replica to 0.5")
        if not self.gpus_wanted:
            raise ValueError("gpus has no use on a CPU: remove it, or else gpus_per_replica 0 or args.device")
        if self.gpus_needed > len(self.gpus):
            raise ValueError(
                f"{self.replicas} replicas with {self.gpus_wanted:g} GPUs each need {self.gpus_needed}, but gpus names "
                f"{len(self.gpus)}: add to it, or lower replicas or gpus_per_replica"
            )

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
        flags = set(map(plain_name, self.args))
        if taken := flags & _SET_BY_THE_SERVICE:
            raise ValueError(f"the service sets {', '.join(sorted(taken))} itself: remove it from args")
        return self

    @model_validator(mode="after")
    def _on_one_node(self) -> Self:
        if not self.urls and (size_of(self.flags or named_flags(self.args), "nnodes") or 1) > 1:
            raise ValueError(
                "args.nnodes: the service starts an engine on one node. Start a server that spans several yourself, "
                "and name its first node in engine.urls"
            )
        return self


class SglangConfig(_SglangServerConfig):
    makes_tokens = True
    takes = {"observe_only", "urls", "args", "dtype", "lora", "seeds", "renormalized_logprobs"}
    _in_file: dict[str, Any] = {}  # that `args.config` names. It is read once, since actors may not see it

    def model_post_init(self, context: object) -> None:
        path = named_flags(self.args).get("config")
        if path and not self.urls:
            self._in_file = flags_in_file(path)

    @property
    def flags(self) -> dict[str, Any]:
        return self._in_file | named_flags(self.args)

    def _gpus_by_args(self) -> int:
        return Parallelism.of(self.flags).gpus

    def _check_args(self) -> None:
        flags = self.flags
        model_overrides(flags)
        context_length(flags)
        if not self.gpus_wanted:
            return
        idle = Parallelism.of(flags).idle_of(self.gpus_wanted)
        for name, default in {"base_gpu_id": 0, "gpu_id_step": 1}.items():
            if str(flags.get(name) or default) != str(default) and not idle:
                raise ValueError(f"an engine sees only its own GPUs: remove args.{name}, and choose them with gpus")


class DiffusionConfig(_SglangServerConfig):
    takes = {"urls", "args"}

    def _given_gpus(self) -> int | None:
        return size_of({plain_name(key): value for key, value in self.args.items()}, "num_gpus")

    def _gpus_by_args(self) -> int:
        return self._given_gpus() or 1

    def _check_args(self) -> None:
        given = self._given_gpus()
        if given and self.gpus_wanted and given > max(self.gpus_wanted, 1):
            raise ValueError(f"args.num_gpus is {given}, but gpus_per_replica is {self.gpus_wanted:g}: remove one")


class CustomConfig(EngineConfig):
    """`kind` names the user's class."""

    takes = {"args"}
    spans_gpus = True

    @field_validator("kind")
    @classmethod
    def _names_a_class(cls, kind: str) -> str:
        where, _, name = import_path(kind).rpartition(":")
        if not where or not name or where.lower() in KINDS:  # as in sglang.diffusion
            built_in = ", ".join(tag for tag in KINDS if tag != _OWN_CLASS)
            raise ValueError(f"expected {built_in}, or your own class as file.py:Name")
        return import_path(kind)

    def _check_takes(self, key: str) -> None:
        """Any misspelt kind with a dot in it ends up here."""
        try:
            super()._check_takes(key)
        except ValueError as error:
            raise ValueError(f"kind {self.kind!r} is read as a class of your own, and {error}") from None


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
