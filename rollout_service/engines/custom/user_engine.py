"""Moved to `tensors/`."""

from rollout_service.engines.tensors.user_engine import UserEngine

__all__ = ["UserEngine"]
