"""Reads verl's config: the adapter's own section, and which of verl's settings the user has changed."""

import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from omegaconf import DictConfig, OmegaConf

from rollout_service.errors import ConfigError

SECTION = "rollout_service"
ROLLOUT = "actor_rollout_ref.rollout"
_DEFAULTS = "verl/trainer/config/_generated_ppo_trainer.yaml"


class AdapterOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The overrides that begin with `+rollout_service.`."""

    url: str | None = None  # of a running service. Without it, the adapter launches one
    python: str | None = None  # of the environment that has the whole package
    settings: dict[str, Any] = {}  # laid over those that come from verl's


def options_in(config: DictConfig) -> AdapterOptions:
    try:
        options = msgspec.convert(plain(config.get(SECTION, {})), AdapterOptions)
    except msgspec.ValidationError as error:
        keys = ", ".join(AdapterOptions.__struct_fields__)
        raise ConfigError(
            f"{SECTION}: {error}. Its keys are {keys}. A setting of the service goes under `settings`, "
            f"as in +{SECTION}.settings.batch.max_staleness=0."
        ) from None
    if options.url and (options.python or options.settings):
        raise ConfigError(f"{SECTION}.url names a running service, which takes no `python` or `settings`. Remove one.")
    return options


def validates(config: DictConfig) -> bool:
    """Whether verl will validate at some time in this run."""
    return bool(config.trainer.val_before_train or config.trainer.test_freq > 0)


def plain(value: object) -> Any:
    """Returns a value of verl's config as dicts and lists."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def changed_settings(config: DictConfig, sections: Iterable[str]) -> dict[str, Any]:
    """Returns, by dotted key, the settings in these sections that are not verl's defaults.

    A setting that by default follows another one is left out, since the change is that other one's. So is one
    that is null, or that this engine's config does not have.
    """
    file = str(importlib.metadata.distribution("verl").locate_file(_DEFAULTS))
    defaults = dict(_flat(OmegaConf.to_container(OmegaConf.load(file))))
    following = [key for key, value in defaults.items() if str(value).startswith("${")]
    return {
        key: value
        for section in sections
        for key, value in _flat(plain(OmegaConf.select(config, section)), section)
        if value not in (None, defaults.get(key, False))
        and not is_under(key, following)
        and not key.endswith("._target_")
    }


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of these, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def _flat(node: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, Mapping):
        yield path, node
        return
    for key, value in node.items():
        yield from _flat(value, f"{path}.{key}" if path else key)
