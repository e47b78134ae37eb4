"""Moved."""

from rollout_service.episodes.environments.player import confined_commands, try_confined_servers

__all__ = ["confined_commands", "try_confined_servers"]
