"""The `engine` section's common keys, and its classes for the `transformers` engine and for a user's own class."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rollout_service.config.engines.kinds import DEFAULT_KIND, OWN_CLASS, key_variables, kinds, kinds_that
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.values import Count, Listed, Natural, Number, Seconds, Section, import_path

_FOR_SOME_KINDS = ("observe_only", "urls", "args", "dtype", "lora")
# Problems for which a kind may have advice: log-probs that differ from the model's, or that ignore the temperature;
# missing routed experts; a context above the model's; and weights that a release of memory loses.
_Topic = Literal["logprobs", "temperature", "routing", "context", "release"]


def plain_name(key: str) -> str:
    """Turns a flag such as `--some-flag` into `some_flag`."""
    return key.strip("-").replace("-", "_")


def size_of(flags: Mapping[str, Any], name: str) -> int | None:
    """Reads a flag as a whole number, or as None if it is left out. Raises `ValueError`."""
    value = flags.get(name)
    if value is None or value is False:
        return None
    if not str(value).isdecimal() or int(value) == 0:
        raise ValueError(f"args.{name} must be a whole number from 1 on")
    return int(value)


def overrides_in(flags: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Reads a flag that holds changes to the model's config.json, as a dict or as JSON. Raises `ValueError`."""
    overrides = flags.get(name) or {}
    if isinstance(overrides, str):
        try:
            overrides = json.loads(overrides)
        except ValueError as error:
            raise ValueError(f"args.{name} is not valid JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ValueError(f"args.{name} must hold keys of config.json, and their values")
    return overrides


def engine_url(url: str) -> str:
    """Checks a server's address, and returns it without a closing slash. Raises `ValueError`."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(f"must not hold a key: put it in {' or '.join(sorted(key_variables()))}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://127.0.0.1:30000")
    return url.rstrip("/")


EngineUrls = Annotated[list[Annotated[str, AfterValidator(engine_url)]], Listed]


def _gpu_numbers(value: object) -> object:
    """Refuses a bare number, which could mean one GPU's number or a count of GPUs."""
    if isinstance(value, int | str):
        raise ValueError("expected a list of the GPUs' numbers, such as [4, 5, 6, 7]")
    return [] if value is None else value


class LoraConfig(Section):
    """The `engine.lora` section, which makes each engine take PEFT adapters."""

    max_rank: Count
    target_modules: Annotated[list[str], Listed] = []  # by default, as `weights/format/adapters.py` chooses
    alpha: Annotated[Number, Field(gt=0)] | None = None  # for tensors that come without their adapter's config


class EngineConfig(Section):
    """The `engine` section. A kind's subclass adds its own keys, and says what it can do and what its `args` mean."""

    driver: ClassVar[str]  # the import path of its `Backend` if it makes tokens, and else of its `Engine`
    makes_tokens: ClassVar[bool] = False  # or else tensors, from prompts that are not tokenized
    takes: ClassVar[set[str]] = set()  # the keys of `_FOR_SOME_KINDS` that may leave their defaults
    spans_gpus: ClassVar[bool] = False  # whether one engine can use several GPUs
    gives_routed_experts: ClassVar[bool] = False
    auto_keeps_dtype: ClassVar[bool] = True  # whether `dtype: auto` serves a checkpoint of 16 bits as it is
    takes_images: ClassVar[bool] = True
    key_variables: ClassVar[tuple[str, ...]] = ()  # hold an attached server's API key, and then any admin key
    python_variable: ClassVar[str] = ""  # names the interpreter, unless `python` does
    packages: ClassVar[tuple[str, ...]] = ()  # whose versions `selftest` reports
    release_flag: ClassVar[str | None] = None  # the key of `args` without which a release frees no GPU memory
    advice: ClassVar[dict[_Topic, str]] = {}  # a sentence to add to our message about the problem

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
        """The GPUs that each engine takes, on a machine that has any."""
        if self.urls:
            return 0
        if self.gpus_per_replica is not None:
            return self.gpus_per_replica
        return 0 if self.args.get("device") == "cpu" else self._gpus_by_args()

    @property
    def gpus_needed(self) -> int:
        """The whole GPUs that all replicas take together. One replica's share cannot come from two GPUs."""
        if 0 < self.gpus_wanted < 1:
            return math.ceil(self.replicas / int(1 / self.gpus_wanted + 1e-9))
        return self.replicas * int(self.gpus_wanted)

    @property
    def interpreter(self) -> str | None:
        """The Python that runs a started server, or None for the service's own."""
        return self.python or os.environ.get(self.python_variable)

    @property
    def flags(self) -> dict[str, Any]:
        """A token server's flags, each under its main name with underscores."""
        return {}

    @property
    def model_overrides(self) -> dict[str, Any]:
        """The changes that the flags make to the model's config.json."""
        return {}

    @property
    def context_length(self) -> int | None:
        """The context that the flags set, in tokens."""
        return None

    @property
    def quantization(self) -> str | None:
        """The method by which the flags have the weights quantized as they load."""
        return None

    @property
    def quantizes(self) -> bool:
        """Whether the flags quantize the weights or the KV cache, which changes log-probs."""
        return bool(self.quantization) or self.flags.get("kv_cache_dtype") not in (None, "auto")

    @property
    def release_loses_weights(self) -> bool:
        """Whether the flags make a release of memory drop the weights too."""
        return False

    @property
    def idle_gpus(self) -> int:
        """The number of each engine's GPUs that the flags leave unused."""
        return 0

    def narrow_dtype(self, stored: str | None) -> str | None:
        """Returns the engines' dtype if it is known to have 16 bits, and else None. `stored` is the checkpoint's."""
        if self.urls:  # their owner chose it
            return None
        given = self.flags.get("dtype", self.dtype)
        dtype = stored if given == "auto" and self.auto_keeps_dtype else given
        return dtype if dtype in ("bfloat16", "float16") else None

    def check_sampling(self, training: Sequence[SamplingConfig], evaluations: Sequence[SamplingConfig]) -> None:
        """Raises `ValueError`, naming the setting, if this engine would sample wrongly for one of the run's sets."""

    def _gpus_by_args(self) -> int:
        return 1

    def _check_args(self) -> None:
        """Raises `ValueError` for `args` that this kind cannot use."""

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
    """The built-in engine, which runs the model with `transformers`."""

    driver = "rollout_service.engines.embedded.backend:EmbeddedBackend"
    makes_tokens = True
    takes = {"dtype", "lora"}
    auto_keeps_dtype = False  # on a CPU it takes float32


class CustomConfig(EngineConfig):
    """An engine that is the user's own class, which `kind` names."""

    driver = "rollout_service.engines.tensors.engine:CustomEngine"
    takes = {"args"}
    spans_gpus = True

    @field_validator("kind")
    @classmethod
    def _names_a_class(cls, kind: str) -> str:
        where, _, name = import_path(kind).rpartition(":")
        if not where or not name or where.lower() in kinds():  # a built-in kind, misspelt with a dot
            built_in = ", ".join(each for each in kinds() if each != OWN_CLASS)
            raise ValueError(f"expected {built_in}, or your own class as file.py:Name")
        return import_path(kind)

    def _check_takes(self, key: str) -> None:
        """Says how the kind was read, since any misspelt kind with a dot in it is taken for a class."""
        try:
            super()._check_takes(key)
        except ValueError as error:
            raise ValueError(f"kind {self.kind!r} is read as a class of your own, and {error}") from None
