"""Moved."""

from rollout_service.episodes.player import VERIFY

__all__ = ["VERIFY"]
