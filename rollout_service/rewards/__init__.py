"""Rewards: the built-in functions, which are public, and the scoring and filtering that runs users' own."""

from rollout_service.rewards.built_in import (
    code,
    exact_match,
    jpeg_compressibility,
    math,
    overlong_penalty,
    reasoning_gym,
    regex,
)

__all__ = ["code", "exact_match", "jpeg_compressibility", "math", "overlong_penalty", "reasoning_gym", "regex"]
