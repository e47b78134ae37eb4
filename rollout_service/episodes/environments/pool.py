"""Moved."""

from rollout_service.episodes.player import EnvironmentFailed

__all__ = ["EnvironmentFailed"]
