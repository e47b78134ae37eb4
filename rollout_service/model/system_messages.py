"""Names that have moved to `model.template`."""

from rollout_service.model.template import is_system

__all__ = ["is_system"]
