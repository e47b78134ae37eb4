"""Engines whose samples are tensors: their shared logic, and the kind that serves a user's own class."""
