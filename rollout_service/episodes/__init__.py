"""Plays one sample: as a single turn, with an environment, or by an agent."""
