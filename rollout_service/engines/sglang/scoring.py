"""Log-probs of given tokens, and the ids of given text, from a server with SGLang's routes."""

import asyncio
import uuid
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service.engines.api import Api
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.sglang.api import FULL_QUEUE_SECONDS, MAX_LOGPROB, raise_unless_queue_is_full
from rollout_service.engines.sglang.images import check_expansion, prompt_fields
from rollout_service.images.vision import Vision
from rollout_service.records import Floats, Ids


class _Input(Struct, array_like=True, gc=False):
    logprob: float | None  # None for the first, and for one that is not finite
    id: int


class _ScoredMeta(Struct):
    input_token_logprobs: list[_Input]


class _Scored(Struct):
    meta_info: _ScoredMeta
    prompt_token_ids: list[int] | None = None


class _Tokenized(Struct):
    tokens: list[list[int]]


async def logprobs_of(
    api: Api, prompt_ids: Ids, response_ids: Ids, *, images: Sequence[bytes] = (), vision: Vision | None = None
) -> Floats:
    """One for each token of the response, at temperature 1. A `Refusal` is the fault of these tokens."""
    context = np.concatenate([prompt_ids, response_ids])
    prompt = prompt_fields(context, images, vision)
    body: dict[str, object] = {
        **prompt,
        "input_ids": prompt["input_ids"].tolist(),
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": len(prompt_ids) - 1,
    }
    try:
        reply = msgspec.json.decode(await _ask(api, body), type=_Scored)
    except msgspec.DecodeError as error:
        raise EngineFault(f"/generate gave a malformed reply: {error}") from None
    if images:
        check_expansion(context, reply.prompt_token_ids)
    tokens = reply.meta_info.input_token_logprobs[1:]
    ids = np.array([token.id for token in tokens])
    # SGLang gives the id 0 for an image's tokens, and for the last of the vocabulary.
    if len(ids) != len(response_ids) or ((ids != response_ids) & (ids != 0)).any():
        raise EngineFault("/generate scored other tokens than it was given")
    logprobs = np.array([token.logprob for token in tokens], np.float32)  # None becomes NaN
    if not (logprobs <= MAX_LOGPROB).all():
        raise EngineFault("/generate gave a log-prob that is above 0, or not finite")
    return logprobs


async def ids_of(api: Api, texts: list[str]) -> list[list[int]]:
    """As the server's own tokenizer reads each."""
    try:
        reply = await api.post("tokenize", {"prompt": texts, "add_special_tokens": False})
        return msgspec.json.decode(reply, type=_Tokenized).tokens
    except msgspec.DecodeError:
        raise Refusal("/tokenize did not answer as SGLang does") from None


async def _ask(api: Api, body: dict[str, object]) -> bytes:
    while True:
        try:
            return await api.post("generate", {"rid": uuid.uuid4().hex, **body})
        except Refusal as refusal:
            raise_unless_queue_is_full(refusal)
        await asyncio.sleep(FULL_QUEUE_SECONDS)
