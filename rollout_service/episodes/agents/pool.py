"""Moved."""

from rollout_service.episodes.player import AgentFailed

__all__ = ["AgentFailed"]
