"""Moved to `tokens/engine.py`."""

from rollout_service.engines.tokens.engine import TokenEngine

SglangServer = TokenEngine
