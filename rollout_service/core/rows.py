"""The former home of `sets.Rows`, until its importers have moved."""

from rollout_service.core.sets import Rows

__all__ = ["Rows"]
