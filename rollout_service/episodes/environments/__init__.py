"""Plays episodes in which the model takes turns with a user's environment class or tools."""
