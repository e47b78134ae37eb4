"""Users' environments, turn by turn."""
