"""Inference engines. `engine.py` has the one protocol, `kinds.py` lists the kinds, and each kind has a folder."""
