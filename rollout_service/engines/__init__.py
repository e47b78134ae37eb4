"""Inference engines. `engine.py` has the one protocol, `kinds.py` lists the kinds, and the folders have them."""
