"""Adapters that fit the service to TRL, slime and Miles. `grpo/` is an example: a whole trainer to copy."""
