"""The engine for each kind of `engine` section. No other code asks which kind it has."""

from rollout_service.config.engines import base as configs
from rollout_service.engines.custom.engine import CustomEngine
from rollout_service.engines.embedded.engine import EmbeddedEngine
from rollout_service.engines.engine import Engine
from rollout_service.engines.sglang.diffusion import DiffusionEngine
from rollout_service.engines.sglang.engine import SglangEngine
from rollout_service.engines.sglang.observed import ObservedEngine

_ENGINES: dict[type[configs.EngineConfig], type[Engine]] = {
    configs.TransformersConfig: EmbeddedEngine,
    configs.SglangConfig: SglangEngine,
    configs.DiffusionConfig: DiffusionEngine,
    configs.CustomConfig: CustomEngine,
}


def engine_class(config: configs.EngineConfig) -> type[Engine]:
    return ObservedEngine if config.observe_only else _ENGINES[type(config)]
