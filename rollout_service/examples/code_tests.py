"""The built-in reward `code`, under the name `passes_tests`. See docs/reference/rewards.md."""

from rollout_service.rewards import code as passes_tests

__all__ = ["passes_tests"]
