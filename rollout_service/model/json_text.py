"""Names that have moved to `model.tools`."""

from rollout_service.model.tools import MAX_ARGUMENTS_DEPTH, are_too_deep, is_deeper_than, without_lone_surrogates

__all__ = ["MAX_ARGUMENTS_DEPTH", "are_too_deep", "is_deeper_than", "without_lone_surrogates"]
