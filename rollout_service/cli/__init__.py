"""The `rollout-service` command."""
