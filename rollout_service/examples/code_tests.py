"""The built-in reward `code`, under the name `passes_tests`. See docs/code-reward.md."""

from rollout_service.rewards import code as passes_tests

__all__ = ["passes_tests"]
