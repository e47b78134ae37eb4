"""Replaced by `TokenEngine.score` and `TokenEngine.tokenize`."""

from typing import Any

from rollout_service.engines.api import Api
from rollout_service.engines.sglang.backend import SglangBackend
from rollout_service.engines.tokens.engine import TokenEngine
from rollout_service.records import Floats, Ids


def _engine_on(api: Any) -> TokenEngine:
    engine = object.__new__(TokenEngine)
    engine.backend = object.__new__(SglangBackend)
    engine.backend.api = api
    return engine


async def logprobs_of(api: Api, prompt_ids: Ids, response_ids: Ids, **images: Any) -> Floats:
    return await _engine_on(api).score(prompt_ids, response_ids, **images)


async def ids_of(api: Api, texts: list[str]) -> list[list[int]]:
    return await _engine_on(api).tokenize(texts)
