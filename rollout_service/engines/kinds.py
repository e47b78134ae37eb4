"""Finds the engine class for an `engine` section. No other code asks which kind it has."""

import pkgutil

from rollout_service.config.engines.base import EngineConfig
from rollout_service.engines.engine import Engine
from rollout_service.engines.tokens.engine import TokenEngine
from rollout_service.engines.tokens.observed import ObservedEngine


def engine_class(config: EngineConfig) -> type[Engine]:
    if config.makes_tokens:  # the kind's driver is then its backend
        return ObservedEngine if config.observe_only else TokenEngine
    driver: type[Engine] = pkgutil.resolve_name(config.driver)
    return driver
