"""One response from an engine, across any number of interruptions.

A request that outlasts the engine's patience is aborted and continued. The tokens that come back show a slow
engine to be working, and nothing is lost, so a deadline never cuts a long response short.
"""

import asyncio
import bisect
import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout_service.config.schema import SamplingConfig
from rollout_service.engines.api import EngineFault, Piece, Refusal
from rollout_service.engines.engine import Engine
from rollout_service.records import FinishReason, Floats, Ids

MAX_EMPTY_REPLIES = 4


@dataclass(slots=True)
class Request:
    prompt_ids: Ids
    sampling: SamplingConfig
    seed: int
    lineage: int
    least_version: int


@dataclass(slots=True)
class Response:
    ids: Ids
    logprobs: Floats
    renormalized: Floats | None
    versions: Ids
    text: str
    finish_reason: FinishReason


class Sampler:
    def __init__(self, engine: Engine, vocabulary: int | None, decode: Callable[[Ids], str]) -> None:
        self._engine, self._vocabulary, self._decode = engine, vocabulary or 2**31, decode
        self._aborts: set[asyncio.Task[None]] = set()

    async def sample(self, request: Request, progressed: Callable[[], None]) -> Response:
        """Raises `Refusal` if the request is at fault, and `EngineFault` otherwise."""
        pieces: list[Piece] = []
        made = empty = 0
        while True:
            await self._engine.ready_for(request.lineage, request.least_version)
            halts = self._engine.halts
            piece = await self._ask(self._body(request, pieces, made), self._engine.patience * 2**empty)
            if (holds := self._engine.holds) and holds.lineage != request.lineage:
                continue  # a rewind has outrun this sample's abort
            if len(piece.ids):
                self._check(piece, request.sampling.max_new_tokens - made)
                pieces.append(piece)
                made, empty = made + len(piece.ids), 0
                if piece.finish != "abort" or made == request.sampling.max_new_tokens:
                    return await self._join(request, pieces)
                progressed()
            elif halts == self._engine.halts:
                if (empty := empty + 1) == MAX_EMPTY_REPLIES:
                    raise EngineFault(f"{empty} replies in a row had no tokens")
                await self._engine.probe()

    def _body(self, request: Request, pieces: list[Piece], made: int) -> dict[str, Any]:
        sampling = request.sampling
        parameters = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": sampling.max_new_tokens - made,
            "sampling_seed": request.seed,
        }
        stops = {"stop": sampling.stop, "stop_token_ids": sampling.stop_token_ids}
        return {
            "input_ids": np.concatenate([request.prompt_ids, *(piece.ids for piece in pieces)]).tolist(),
            "sampling_params": parameters | {name: value for name, value in stops.items() if value},
            "return_logprob": True,
        } | ({"return_sampling_mask": True} if self._engine.renormalizes and sampling.truncates else {})

    async def _ask(self, body: dict[str, Any], seconds: float) -> Piece:
        while True:
            try:
                return await self._ask_once(body, seconds)
            except Refusal as refusal:
                if refusal.status not in (429, 503):
                    raise (refusal if refusal.status in (400, 413) else EngineFault(str(refusal))) from None
                await asyncio.sleep(0.25)  # its queue is full; if it stays so, the run stalls

    async def _ask_once(self, body: dict[str, Any], seconds: float) -> Piece:
        # SGLang aborts by prefix and remembers aborts, so ids have one length and are never reused.
        engine, rid = self._engine, uuid.uuid4().hex
        reply = asyncio.ensure_future(engine.api.generate(body | {"rid": rid}))
        try:
            if not await engine.finishes(reply, seconds):
                self._abort(rid)
                if not await engine.finishes(reply, engine.patience):
                    raise EngineFault(f"a request got no reply in {seconds + engine.patience:g} s, nor to its abort")
            return reply.result()
        finally:
            if reply.cancel():
                self._abort(rid)  # SGLang takes seconds to notice a closed connection
            elif not reply.cancelled():
                reply.exception()

    def _abort(self, rid: str) -> None:
        async def abort() -> None:
            with contextlib.suppress(EngineFault, Refusal, RuntimeError):
                await engine.within(engine.patience, "an abort", api.control("abort_request", rid=rid))

        engine, api = self._engine, self._engine.api
        self._aborts.add(task := asyncio.create_task(abort()))
        task.add_done_callback(self._aborts.discard)

    def _check(self, piece: Piece, asked: int) -> None:
        if len(piece.ids) > asked or piece.finish not in ("stop", "length", "abort"):
            raise EngineFault(f"asked for {asked} tokens, it gave {len(piece.ids)} and finished with {piece.finish!r}")
        if piece.ids.min() < 0 or piece.ids.max() >= self._vocabulary:
            raise EngineFault("it gave a token id outside the vocabulary")

    def _versions(self, piece: Piece, request: Request) -> Ids:
        versions = np.full(len(piece.ids), -1, np.int32)
        for span in piece.spans:
            version = self._engine.version_of(span.version, request.lineage)
            versions[span.start : span.end] = -1 if version is None else version
        if versions.min() < request.least_version:
            labels = [span.version for span in piece.spans]
            raise EngineFault(f"it labelled tokens {labels}, where version {request.least_version} or later is due")
        return versions

    async def _join(self, request: Request, pieces: list[Piece]) -> Response:
        ids = np.concatenate([piece.ids for piece in pieces])
        end, text, stopped = len(ids), pieces[0].text, pieces[-1].finish == "stop"
        if len(pieces) > 1:  # a character or a stop string may straddle two pieces
            end, text, stopped = await asyncio.to_thread(self._decode_whole, ids, request.sampling, stopped)
        renormalized = [piece.renormalized for piece in pieces if piece.renormalized is not None]
        return Response(
            ids[:end],
            np.concatenate([piece.logprobs for piece in pieces])[:end],
            np.concatenate(renormalized)[:end] if len(renormalized) == len(pieces) else None,
            np.concatenate([self._versions(piece, request) for piece in pieces])[:end],
            text,
            "stop" if stopped else "length",
        )

    def _decode_whole(self, ids: Ids, sampling: SamplingConfig, stopped: bool) -> tuple[int, str, bool]:
        text = self._decode(ids[:-1] if stopped and ids[-1] in sampling.stop_token_ids else ids)
        if not any(stop in text for stop in sampling.stop):
            return len(ids), text, stopped
        ends = range(len(ids) + 1)
        end = bisect.bisect(ends, False, key=lambda end: any(stop in self._decode(ids[:end]) for stop in sampling.stop))
        return end, text[: min(text.index(stop) for stop in sampling.stop if stop in text)], True
