"""The former home of two names in `messages`, until their importers have moved."""

from rollout_service.core.messages import NO_CHANGE
from rollout_service.core.messages import digests_differ as differ

__all__ = ["NO_CHANGE", "differ"]
