"""One response from a token engine, across any number of interruptions.

A request that outlasts the engine's patience is aborted and continued. The tokens that come back show a slow
engine to be working, and nothing is lost, so a deadline never cuts a long response short.
"""

import asyncio
import bisect
import contextlib
import itertools
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from rollout_service.config.schema import SamplingConfig
from rollout_service.engines.api import EngineFault, Piece, Refusal
from rollout_service.engines.clock import Deadline
from rollout_service.engines.responses import Request, Response, joined
from rollout_service.engines.token_engine import TokenEngine
from rollout_service.records import Ids

MAX_EMPTY_REPLIES = 4


class TokenSampler:
    def __init__(self, engine: TokenEngine, vocabulary: int | None, decode: Callable[[Ids], str]) -> None:
        self._engine, self._vocabulary, self._decode = engine, vocabulary or 2**31, decode
        self._aborts: set[asyncio.Task[None]] = set()
        # SGLang aborts by prefix and remembers aborts, so ids have one length and are never reused.
        self._rids = map(f"{secrets.token_hex(8)}{{:016x}}".format, itertools.count())

    async def sample(self, request: Request, progressed: Callable[[], None]) -> Response:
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
                empty = await self._after_an_empty_reply(empty)

    async def _after_an_empty_reply(self, earlier: int) -> int:
        if earlier + 1 == MAX_EMPTY_REPLIES:
            raise EngineFault(f"{MAX_EMPTY_REPLIES} replies in a row had no tokens")
        await self._engine.probe()
        return earlier + 1

    def _body(self, request: Request, pieces: list[Piece], made: int) -> dict[str, Any]:
        sampling = request.sampling
        parameters: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": sampling.max_new_tokens - made,
            "sampling_seed": request.seed,
        }
        if sampling.stop:
            parameters["stop"] = sampling.stop
        if sampling.stop_token_ids:
            parameters["stop_token_ids"] = sampling.stop_token_ids
        ids = np.concatenate([request.prompt_ids, *(piece.ids for piece in pieces)]) if pieces else request.prompt_ids
        body = {"input_ids": ids.tolist(), "sampling_params": parameters, "return_logprob": True}
        return body | {"return_sampling_mask": True} if self._engine.renormalizes and sampling.truncates else body

    async def _ask(self, body: dict[str, Any], seconds: float) -> Piece:
        engine = self._engine
        while True:
            rid = next(self._rids)
            try:
                async with Deadline(engine.clock, seconds, lambda rid=rid: self._abort(rid), engine.patience):  # type: ignore[misc]
                    return await engine.api.generate(body | {"rid": rid})
            except TimeoutError:
                self._abort(rid)
                raise EngineFault(
                    f"a request got no reply in {seconds + engine.patience:g} s, nor to its abort"
                ) from None
            except asyncio.CancelledError:
                self._abort(rid)  # SGLang takes seconds to notice a closed connection
                raise
            except Refusal as refusal:
                if refusal.status not in (429, 503):
                    raise (refusal if refusal.status in (400, 413) else EngineFault(str(refusal))) from None
            await asyncio.sleep(0.25)  # its queue is full; if it stays so, the run stalls

    def _abort(self, rid: str) -> None:
        async def abort() -> None:
            with contextlib.suppress(EngineFault, Refusal):
                await engine.within(min(engine.patience, 120), "an abort", api.control("abort_request", rid=rid))

        engine, api = self._engine, self._engine.api
        self._aborts.add(task := asyncio.create_task(abort()))
        task.add_done_callback(self._aborts.discard)

    def _check(self, piece: Piece, asked: int) -> None:
        if len(piece.ids) > asked or piece.finish not in ("stop", "length", "abort"):
            raise EngineFault(f"asked for {asked} tokens, it gave {len(piece.ids)} and finished with {piece.finish!r}")
        if piece.ids.view(np.uint32).max() >= self._vocabulary:  # negative ids wrap around
            raise EngineFault("it gave a token id outside the vocabulary")

    def _labelled(self, piece: Piece, request: Request) -> Response:
        versions, covered, oldest = np.empty(len(piece.ids), np.int32), 0, 2**31
        for span in piece.spans:
            version = self._engine.version_of(span.version, request.lineage)
            if span.start <= covered < span.end and version is not None:
                versions[span.start : span.end], covered, oldest = version, span.end, min(oldest, version)
        if covered < len(versions) or oldest < request.least_version:
            labels = [span.version for span in piece.spans]
            raise EngineFault(f"it labelled tokens {labels}, where version {request.least_version} or later is due")
        finish_reason: Any = "stop" if piece.finish == "stop" else "length"
        return Response(piece.ids, piece.logprobs, piece.renormalized, versions, oldest, piece.text, finish_reason)

    async def _join(self, request: Request, pieces: list[Piece]) -> Response:
        whole = joined([self._labelled(piece, request) for piece in pieces])
        if len(pieces) > 1:  # a character or a stop string may straddle two pieces
            await asyncio.to_thread(self._read_again, whole, request.sampling)
        return whole

    def _read_again(self, whole: Response, sampling: SamplingConfig) -> None:
        ids = whole.ids
        whole.text = self._decode(
            ids[:-1] if whole.finish_reason == "stop" and ids[-1] in sampling.stop_token_ids else ids
        )
        if not (found := [whole.text.index(stop) for stop in sampling.stop if stop in whole.text]):
            return
        ends = range(len(ids) + 1)
        end = bisect.bisect(ends, False, key=lambda end: any(stop in self._decode(ids[:end]) for stop in sampling.stop))
        whole.ids, whole.logprobs, whole.versions = ids[:end], whole.logprobs[:end], whole.versions[:end]
        whole.renormalized = None if whole.renormalized is None else whole.renormalized[:end]
        whole.text, whole.finish_reason = whole.text[: min(found)], "stop"
