"""Moved to `tensors/`."""
