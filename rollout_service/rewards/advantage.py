"""Names that have moved to `rewards.filter_chain`."""

from rollout_service.rewards.filter_chain import advantage_pool

__all__ = ["advantage_pool"]
