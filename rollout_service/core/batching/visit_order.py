"""The former name of `VisitOrder`."""

from rollout_service.core.batching.prompt_sampler import VisitOrder as TurnOrder

__all__ = ["TurnOrder"]
