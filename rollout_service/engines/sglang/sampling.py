"""One response from SGLang, across any number of interruptions.

A request that is aborted comes back with its tokens, and is continued from them, here or on another engine.
"""

import asyncio
import bisect
import logging
from typing import Any

import numpy as np

from rollout_service.config.sampling import SamplingConfig
from rollout_service.core import seeds
from rollout_service.core.messages import Weights
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Interrupted, Request, Response, joined
from rollout_service.engines.sglang.api import FULL_QUEUE_SECONDS, Segment, raise_unless_queue_is_full
from rollout_service.engines.sglang.images import check_expansion, prompt_fields
from rollout_service.engines.sglang.limits import tokens_in_flight
from rollout_service.engines.sglang.routing import routing_in
from rollout_service.engines.sglang.server import SglangServer
from rollout_service.model.files import NO_LIMIT
from rollout_service.records import RENORMALIZED, Array, Columns, Ids

MAX_EMPTY_REPLIES = 4
MAX_STRAY_TOKENS = 8  # in a row, before a turn ends for want of any other
_log = logging.getLogger(__name__)


class TokenSampler:
    def __init__(self, engine: SglangServer) -> None:
        self._engine = engine
        self._vocabulary = engine.spec.vocabulary or NO_LIMIT
        self._decode = engine.spec.decode
        self._rids: dict[Request, str] = {}  # of the requests that the server has
        self._warned_of_lost_routing = False

    async def sample(self, request: Request) -> Response:
        engine = self._engine
        empty_replies = 0
        stray_tokens = 0
        while True:
            # Versions never fall within a sample, though the engine that it came from may have been ahead.
            least_version = int(request.begun.versions[-1]) if request.begun else request.least_version
            weights = await engine.ready_for(request.lineage, least_version)
            if request.interrupted:
                raise Interrupted
            halts = engine.halts
            label = engine.label
            tokens_left = request.sampling.max_new_tokens - request.made
            segment = await self._ask(request, empty_replies)
            if not segment or (engine.loaded_weights and engine.loaded_weights.lineage != request.lineage):
                continue  # its queue is full, or a rewind has outrun this sample's abort
            if not len(segment.ids):
                if halts == engine.halts and not request.interrupted:  # nothing that we did explains it
                    empty_replies = await self._after_an_empty_reply(empty_replies)
                continue
            self._check(segment, tokens_left)
            if request.images:
                check_expansion(_context_of(request), segment.prompt_ids)
            if weights.adapter and any(span.version != label for span in segment.spans):
                continue  # it waited out an update of the full weights, and then ran with the old adapter on them
            if request.sampling.routed_experts and self._may_be_rerouted(segment, request, weights):
                self._warn_of_lost_routing()
                continue
            part = await self._labelled(segment, request, weights)
            if not part:
                continue
            whole = joined([request.begun, part]) if request.begun else part
            empty_replies = 0
            if request.vision and whole.ids[-1] in request.vision.placeholders:
                stray_tokens = stray_tokens + 1 if len(segment.ids) == 1 else 1
                _take_back_the_last_token(whole, request)
                if stray_tokens < MAX_STRAY_TOKENS:
                    continue
                if not request.begun:
                    raise Refusal("the model begins its response with an image token, again and again")
            elif segment.finish == "abort" and len(segment.ids) < tokens_left:
                request.begun = whole
                continue
            if request.begun:  # a character or a stop string may straddle two segments
                await asyncio.to_thread(self._read_again, whole, request.sampling)
            elif await self._lacks_text(whole, request.sampling):
                raise EngineFault(f"it gave no text for {len(whole.ids)} tokens. Was it started without its tokenizer?")
            return whole

    def interrupt(self, request: Request) -> None:
        request.interrupted = True
        if request in self._rids and not self._engine.clock.halted:  # in an update it would lose its latest tokens
            self._engine.monitor.abort(self._rids[request])

    async def _after_an_empty_reply(self, earlier: int) -> int:
        """Returns how many there have been in a row."""
        if earlier + 1 == MAX_EMPTY_REPLIES:
            raise EngineFault(f"{MAX_EMPTY_REPLIES} replies in a row had no tokens")
        await self._engine.probe()
        return earlier + 1

    def _body(self, request: Request, rid: str) -> dict[str, Any]:
        sampling = request.sampling
        parameters: dict[str, object] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": sampling.max_new_tokens - request.made,
        }
        if self._engine.config.engine.seeds:
            parameters["sampling_seed"] = request.seed
        if sampling.stop:
            parameters["stop"] = sampling.stop
        if stop_token_ids := [*sampling.stop_token_ids, *(request.vision.placeholders if request.vision else ())]:
            parameters["stop_token_ids"] = stop_token_ids
        prompt = prompt_fields(_context_of(request), request.images, request.vision)
        body = {"rid": rid, **prompt, "sampling_params": parameters, "return_logprob": True}
        if sampling.truncates and (sampling.top_p, sampling.top_k) in self._engine.renormalizes:
            body["return_sampling_mask"] = True
        if sampling.routed_experts:
            body["return_routed_experts"] = True
            body["routed_experts_start_len"] = _first_unrouted(request)
        return body

    async def _ask(self, request: Request, empty_replies: int) -> Segment | None:
        """None if the engine's queue is full. If it stays so, the run stalls."""
        monitor = self._engine.monitor
        self._rids[request] = rid = next(monitor.rids)
        body = self._body(request, rid)
        try:
            with self._engine.adapters.applied_to(body):
                return await monitor.generate(body, empty_replies)
        except Refusal as refusal:
            raise_unless_queue_is_full(refusal)
        finally:
            del self._rids[request]
        await asyncio.sleep(FULL_QUEUE_SECONDS)
        return None

    def _check(self, segment: Segment, asked: int) -> None:
        made = len(segment.ids)
        if made > asked or segment.finish not in ("stop", "length", "abort"):
            raise EngineFault(f"asked for {asked} tokens, it gave {made} and finished with {segment.finish!r}")
        if segment.largest_id >= self._vocabulary:
            raise EngineFault("it gave a token id outside the vocabulary")

    async def _labelled(self, segment: Segment, request: Request, sent_to: Weights) -> Response | None:
        """Gives each token its version. None if these tokens are to be made again."""
        versions = np.empty(len(segment.ids), np.int32)
        covered = 0
        oldest = NO_LIMIT
        for span in segment.spans:
            version = sent_to.version if sent_to.adapter else self._engine.version_of(span.version, request.lineage)
            if version is not None and not segment.spans_are_exact:
                version = min(version, sent_to.version)  # any token may be as old as the request
            if span.start <= covered < span.end and version is not None:
                versions[span.start : span.end] = version
                covered = span.end
                oldest = min(oldest, version)
        if covered < len(versions) or oldest < request.least_version:
            labels = [span.version for span in segment.spans]
            raise EngineFault(f"it labelled tokens {labels}, where version {request.least_version} or later is due")
        if lag := self._label_lag():
            versions = np.concatenate([np.full(lag, min(oldest, sent_to.version), np.int32), versions])[:-lag]
            oldest = int(versions[0])
        return Response(
            ids=segment.ids,
            logprobs=segment.logprobs,
            versions=versions,
            oldest_version=oldest,
            text=segment.text,
            finish_reason="stop" if segment.finish == "stop" else "length",
            per_token=self._columns(segment, request.sampling),
            routed_experts=self._routing(segment, request) if request.sampling.routed_experts else None,
        )

    def _label_lag(self) -> int:
        """The number of tokens after an update that may have the new label, though the old weights made them."""
        engine = self._engine.config.engine
        may_pause_in_place = engine.observe_only or engine.kv_cache_on_update == "keep"
        return tokens_in_flight(self._engine.settings) if may_pause_in_place else 0

    def _may_be_rerouted(self, segment: Segment, request: Request, sent_to: Weights) -> bool:
        """Whether the request may have stayed in the server during an update."""
        if segment.spans_are_exact:
            return len(segment.spans) > 1
        if segment.never_retracted or not self._engine.config.engine.observe_only:
            return False
        return self._engine.version_of(segment.spans[0].version, request.lineage) != sent_to.version

    def _columns(self, segment: Segment, sampling: SamplingConfig) -> Columns:
        """A batch has a column only if all its samples do, so a set that truncates nothing has this one too."""
        if self._engine.renormalizes and not sampling.truncates:
            renormalized = segment.logprobs if sampling.temperature else np.zeros_like(segment.logprobs)
            return segment.per_token | {RENORMALIZED: renormalized}
        return segment.per_token

    def _routing(self, segment: Segment, request: Request) -> Array:
        assert self._engine.spec.experts
        inputs = len(request.prompt_ids) + request.made + len(segment.ids) - 1
        return routing_in(segment.routed_experts, inputs - _first_unrouted(request), self._engine.spec.experts)

    def _warn_of_lost_routing(self) -> None:
        """After an update, SGLang gives the new weights' routing for the old ones' tokens too. Ours abort instead."""
        if not self._warned_of_lost_routing:
            self._warned_of_lost_routing = True
            _log.warning(
                "Tokens that span an update of %s have lost their routed experts, and are made again. Have the trainer "
                "pause it with the mode abort (in Miles, --pause-generation-mode abort), so that they are kept.",
                self._engine.api.url,
            )

    async def _lacks_text(self, response: Response, sampling: SamplingConfig) -> bool:
        is_only_an_end = len(response.ids) == 1 and response.finish_reason == "stop"  # which needs no tokenizer
        return not response.text and not is_only_an_end and await asyncio.to_thread(self._has_text, response, sampling)

    def _has_text(self, response: Response, sampling: SamplingConfig) -> bool:
        """Whether any comes before the stop, in whole characters. If so, a reward must not be shown an empty one."""
        text = self._decode(response.ids)
        ends = [text.index(stop) for stop in sampling.stop if stop in text]
        if ends:
            text = text[: min(ends)]
        elif response.finish_reason == "stop":
            text = self._decode(response.ids[:-1])
        return bool(text.replace("\N{REPLACEMENT CHARACTER}", "").strip())

    def _read_again(self, whole: Response, sampling: SamplingConfig) -> None:
        """Gives the text, and the end, that the server would have given had it not been interrupted."""
        ids = whole.ids
        ends_in_a_stop_token = whole.finish_reason == "stop" and ids[-1] in sampling.stop_token_ids
        whole.text = self._decode(ids[:-1] if ends_in_a_stop_token else ids)
        stops_at = [whole.text.index(stop) for stop in sampling.stop if stop in whole.text]
        if not stops_at:
            return

        def has_stopped(length: int) -> bool:
            text = self._decode(ids[:length])
            return any(stop in text for stop in sampling.stop)

        whole.cut(bisect.bisect(range(len(ids) + 1), False, key=has_stopped))
        whole.text = whole.text[: min(stops_at)]
        whole.finish_reason = "stop"


def _first_unrouted(request: Request) -> int:
    """The position of the first input whose routing is not known yet. A token that was just made has not been one."""
    return len(request.prompt_ids) + request.made - 1 if request.begun else request.routed_from


def _context_of(request: Request) -> Ids:
    return np.concatenate([request.prompt_ids, request.begun.ids]) if request.begun else request.prompt_ids


def _take_back_the_last_token(whole: Response, request: Request) -> None:
    """An image token with no image would hang a later request, and fail the trainer's pass. So it is drawn again."""
    whole.cut(len(whole.ids) - 1)
    whole.finish_reason = "length"
    request.begun = whole if len(whole.ids) else None
    request.seed = seeds.sample_seed(seeds.derive("again", request.seed), 0)
