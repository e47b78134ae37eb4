"""Which parts make up each kind of engine."""

from collections.abc import Callable

from rollout_service.config.schema import Config
from rollout_service.engines.diffusion import DiffusionEngine
from rollout_service.engines.engine import Engine, Site
from rollout_service.engines.observed import ObservedEngine, ObservedSampler
from rollout_service.engines.responses import Sampler
from rollout_service.engines.sampling import TokenSampler
from rollout_service.engines.tensor_engine import CustomEngine
from rollout_service.engines.token_engine import TokenEngine
from rollout_service.engines.updates import Updates
from rollout_service.records import Ids


def parts_of(
    config: Config, site: Site, vocabulary: int | None, decode: Callable[[Ids], str]
) -> tuple[Engine, Sampler, object]:
    """The engine, its sampler, and what has its `load` and `set_pause`."""
    if config.engine.observe_only:
        observed = ObservedEngine(config, site)
        return observed, ObservedSampler(observed, vocabulary, decode), observed
    if config.engine.makes_tokens:
        engine = TokenEngine(config, site)
        return engine, TokenSampler(engine, vocabulary, decode), Updates(engine)
    whole = (DiffusionEngine if config.engine.is_sglang else CustomEngine)(config, site)
    return whole, whole, whole
