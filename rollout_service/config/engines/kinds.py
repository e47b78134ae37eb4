"""The registry of engine kinds. Each kind's config class says what it can do, and names the code that drives it."""

import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollout_service.config.engines.base import EngineConfig

DEFAULT_KIND = "transformers"
OWN_CLASS = "your own class"  # stands for every kind that is an import path
# By `engine.kind`, the config class in this folder. They are named and not imported, since they import this module.
_CONFIG_CLASSES = {
    DEFAULT_KIND: "base:TransformersConfig",
    "sglang": "sglang:SglangConfig",
    "vllm": "vllm:VllmConfig",
    "sglang_diffusion": "sglang:DiffusionConfig",
    OWN_CLASS: "base:CustomConfig",
}


@functools.cache
def kinds() -> "dict[str, type[EngineConfig]]":
    """Returns each kind's config class."""
    return {kind: pkgutil.resolve_name(f"{__package__}.{name}") for kind, name in _CONFIG_CLASSES.items()}


def kinds_that(fit: "Callable[[type[EngineConfig]], bool]") -> str:
    """Lists the kinds whose config class fits, for an error message."""
    return " or ".join(kind for kind, section in kinds().items() if fit(section))


def key_variables() -> set[str]:
    """Returns the names of the environment variables that hold any kind's keys."""
    return {name for section in kinds().values() for name in section.key_variables}


def kind_of(section: object) -> str:
    """Returns the registry's key for an `engine` section, whether it is still a dict or already a config class."""
    kind = section.get("kind", DEFAULT_KIND) if isinstance(section, dict) else getattr(section, "kind", DEFAULT_KIND)
    return kind if isinstance(kind, str) and kind in _CONFIG_CLASSES else OWN_CLASS
