"""The former place of two functions of `fields`."""

from rollout_service.prompts.fields import prefix_in, with_prefix

__all__ = ["prefix_in", "with_prefix"]
