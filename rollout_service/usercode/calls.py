"""Moved."""

from rollout_service.usercode.job import Misstep

__all__ = ["Misstep"]
