"""The filter chain, where it has users' code in it."""

from rollout_service.config.schema import Config
from rollout_service.usercode.pool import ProcessPool


def filter_pool(config: Config) -> ProcessPool:
    """Its calls take an encoded `StoredGroup`, and give the reason for its rejection or None."""
    return ProcessPool(config, None)
