"""Which parts make up each kind of engine."""

from collections.abc import Callable

from rollout_service.config.schema import Config
from rollout_service.engines.engine import Engine, EngineSpec
from rollout_service.engines.responses import Sampler
from rollout_service.engines.sglang.diffusion import DiffusionEngine
from rollout_service.engines.sglang.observed import ObservedEngine, ObservedSampler
from rollout_service.engines.sglang.sampling import TokenSampler
from rollout_service.engines.sglang.server import TokenEngine
from rollout_service.engines.sglang.updates import Updates
from rollout_service.engines.tensor_engine import CustomEngine
from rollout_service.records import Ids


def parts_of(
    config: Config, spec: EngineSpec, vocabulary: int | None, decode: Callable[[Ids], str]
) -> tuple[Engine, Sampler, object]:
    """The engine, its sampler, and what has its `load` and `set_pause`."""
    if config.engine.observe_only:
        observed = ObservedEngine(config, spec)
        return observed, ObservedSampler(observed, vocabulary, decode), observed
    if config.engine.makes_tokens:
        engine = TokenEngine(config, spec)
        return engine, TokenSampler(engine, vocabulary, decode), Updates(engine)
    whole = (DiffusionEngine if config.engine.is_sglang else CustomEngine)(config, spec)
    return whole, whole, whole
