"""Moved."""

from rollout_service.episodes.environments.process import environment_pool

__all__ = ["environment_pool"]
