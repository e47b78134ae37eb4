"""The built-in filters, to call from a filter of one's own."""

from rollout_service.core.batching.filters import max_truncated, nonzero_std, pass_rate, zero_advantage

__all__ = ["max_truncated", "nonzero_std", "pass_rate", "zero_advantage"]
