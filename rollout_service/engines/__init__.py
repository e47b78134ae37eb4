"""Inference engines: the protocol in `engine.py`, shared logic in `tokens/` and `tensors/`, and a folder per kind."""
