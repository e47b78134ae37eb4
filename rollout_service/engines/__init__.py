"""Inference servers: starting them, speaking to them, and checking their weights."""
