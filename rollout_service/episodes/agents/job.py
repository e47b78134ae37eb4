"""Moved."""

from rollout_service.episodes.agents.forked import agent_pool

__all__ = ["agent_pool"]
