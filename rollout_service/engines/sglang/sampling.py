"""One response from a token engine, across any number of interruptions.

A request that is aborted comes back with its tokens, and is continued from them, here or on another engine.
"""

import asyncio
import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from rollout_service.config.schema import SamplingConfig
from rollout_service.engines.api import EngineFault, Refusal, Segment
from rollout_service.engines.responses import Interrupted, Request, Response, joined
from rollout_service.engines.sglang.server import TokenEngine
from rollout_service.records import Ids

MAX_EMPTY_REPLIES = 4


class TokenSampler:
    def __init__(self, engine: TokenEngine, vocabulary: int | None, decode: Callable[[Ids], str]) -> None:
        self._engine = engine
        self._vocabulary = vocabulary or 2**31
        self._decode = decode
        self._rids: dict[Request, str] = {}

    async def sample(self, request: Request) -> Response:
        engine = self._engine
        empty = 0
        while True:
            # Versions never fall within a sample, though the engine that it came from may have been ahead.
            await engine.ready_for(
                request.lineage, int(request.begun.versions[-1]) if request.begun else request.least_version
            )
            if request.interrupted:
                raise Interrupted
            halts = engine.halts
            left = request.sampling.max_new_tokens - request.made
            segment = await self._ask(request, empty)
            if not segment or (engine.loaded_weights and engine.loaded_weights.lineage != request.lineage):
                continue  # its queue is full, or a rewind has outrun this sample's abort
            if not len(segment.ids):
                if halts == engine.halts and not request.interrupted:
                    empty = await self._after_an_empty_reply(empty)
                continue
            self._check(segment, left)
            if not (part := await self._labelled(segment, request)):
                continue
            whole = joined([request.begun, part]) if request.begun else part
            empty = 0
            if segment.finish == "abort" and len(segment.ids) < left:
                request.begun = whole
                continue
            if request.begun:  # a character or a stop string may straddle two pieces
                await asyncio.to_thread(self._read_again, whole, request.sampling)
            return whole

    def interrupt(self, request: Request) -> None:
        request.interrupted = True
        if request in self._rids and not self._engine.clock.halted:  # in an update it would lose its latest tokens
            self._engine.monitor.abort(self._rids[request])

    async def _after_an_empty_reply(self, earlier: int) -> int:
        if earlier + 1 == MAX_EMPTY_REPLIES:
            raise EngineFault(f"{MAX_EMPTY_REPLIES} replies in a row had no tokens")
        await self._engine.probe()
        return earlier + 1

    def _body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        parameters: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": sampling.max_new_tokens - request.made,
            "sampling_seed": request.seed,
        }
        if sampling.stop:
            parameters["stop"] = sampling.stop
        if sampling.stop_token_ids:
            parameters["stop_token_ids"] = sampling.stop_token_ids
        ids = np.concatenate([request.prompt_ids, request.begun.ids]) if request.begun else request.prompt_ids
        body = {"input_ids": ids, "sampling_params": parameters, "return_logprob": True}
        return body | {"return_sampling_mask": True} if self._engine.renormalizes and sampling.truncates else body

    async def _ask(self, request: Request, empty_replies: int) -> Segment | None:
        """None if the engine's queue is full. If it stays so, the run stalls."""
        monitor = self._engine.monitor
        self._rids[request] = rid = next(monitor.rids)
        try:
            return await monitor.generate(self._body(request) | {"rid": rid}, empty_replies)
        except Refusal as refusal:
            if refusal.status not in (429, 503):
                raise (refusal if refusal.status in (400, 413) else EngineFault(str(refusal))) from None
        finally:
            del self._rids[request]
        await asyncio.sleep(0.25)
        return None

    def _check(self, segment: Segment, asked: int) -> None:
        if len(segment.ids) > asked or segment.finish not in ("stop", "length", "abort"):
            raise EngineFault(
                f"asked for {asked} tokens, it gave {len(segment.ids)} and finished with {segment.finish!r}"
            )
        if segment.largest_id >= self._vocabulary:
            raise EngineFault("it gave a token id outside the vocabulary")

    async def _labelled(self, segment: Segment, request: Request) -> Response | None:
        """None if these tokens are to be made again."""
        versions = np.empty(len(segment.ids), np.int32)
        covered = 0
        oldest = 2**31
        for span in segment.spans:
            version = self._engine.version_of(span.version, request.lineage)
            if span.start <= covered < span.end and version is not None:
                versions[span.start : span.end] = version
                covered = span.end
                oldest = min(oldest, version)
        if covered < len(versions) or oldest < request.least_version:
            labels = [span.version for span in segment.spans]
            raise EngineFault(f"it labelled tokens {labels}, where version {request.least_version} or later is due")
        finish_reason: Any = "stop" if segment.finish == "stop" else "length"
        return Response(
            segment.ids, segment.logprobs, segment.renormalized, versions, oldest, segment.text, finish_reason
        )

    def _read_again(self, whole: Response, sampling: SamplingConfig) -> None:
        ids = whole.ids
        whole.text = self._decode(
            ids[:-1] if whole.finish_reason == "stop" and ids[-1] in sampling.stop_token_ids else ids
        )
        if not (found := [whole.text.index(stop) for stop in sampling.stop if stop in whole.text]):
            return
        ends = range(len(ids) + 1)
        end = bisect.bisect(ends, False, key=lambda end: any(stop in self._decode(ids[:end]) for stop in sampling.stop))
        whole.ids = ids[:end]
        whole.logprobs = whole.logprobs[:end]
        whole.versions = whole.versions[:end]
        whole.renormalized = None if whole.renormalized is None else whole.renormalized[:end]
        whole.text = whole.text[: min(found)]
        whole.finish_reason = "stop"
