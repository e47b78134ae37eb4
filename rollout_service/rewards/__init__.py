"""Rewards: the built-in functions, and the processes in which they and users' functions run."""

from rollout_service.rewards.built_in import (
    exact_match,
    jpeg_compressibility,
    math,
    overlong_penalty,
    reasoning_gym,
    regex,
)

__all__ = ["exact_match", "jpeg_compressibility", "math", "overlong_penalty", "reasoning_gym", "regex"]
