"""The engine for every kind that makes tokens. A `Backend` speaks to the server, and this decides what to say.

- A request that is aborted comes back with its tokens, and is continued from them, here or on another engine.
- The server labels each token with the weights that made it. A label names the run, the lineage and the version.
- An update goes: pause, forget the weights, load and label the new ones, resume. After a failure on the way, the
  engine stays halted until a whole update succeeds.
"""

import asyncio
import logging
import pkgutil
from collections.abc import Sequence

import numpy as np

from rollout_service.config.sampling import SamplingConfig
from rollout_service.core import seeds
from rollout_service.core.messages import EngineInfo, PauseMode, TransferRole, Weights
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.responses import Interrupted, Request, Response, decode_and_cut, has_text, joined
from rollout_service.engines.server import ServerEngine
from rollout_service.engines.server_process import ServerCommand
from rollout_service.engines.tokens.adapters import Adapters
from rollout_service.engines.tokens.backend import (
    MAX_AUTOMATIC_CONCURRENCY,
    MAX_LOGPROB,
    STARTING_LABEL,
    UNKNOWN_LABEL,
    Backend,
    Capabilities,
    Segment,
    SegmentRequest,
    ServedModel,
    new_request_id,
    one_token_request,
)
from rollout_service.engines.tokens.identity import other_architecture, started_with
from rollout_service.engines.tokens.monitor import Monitor
from rollout_service.engines.tokens.nccl_probe import has_rocm, nccl_setup_of
from rollout_service.engines.tokens.routing import routing_in
from rollout_service.images.vision import Vision
from rollout_service.model.files import NO_LIMIT, folder_of
from rollout_service.protocol import NcclSetup, TensorSpec
from rollout_service.records import Array, Floats, Ids
from rollout_service.weights.format.checkpoints import LanguageModelChecker

MAX_EMPTY_REPLIES = 4
MAX_STRAY_TOKENS = 8  # image tokens in a row, before a turn ends for want of any other token
FULL_QUEUE_SECONDS = 0.25  # before asking again
_SLOTS_IF_UNKNOWN = 256
_log = logging.getLogger(__name__)


class TokenEngine(ServerEngine):
    """A language model's server, of any kind. A teacher's is one too, and is only asked to `score`."""

    checker = LanguageModelChecker
    # These four exist from `connect` on.
    backend: Backend
    can: Capabilities
    _monitor: Monitor
    _adapters: Adapters

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self.keeps_cache = spec.config.engine.kv_cache_on_update == "keep"
        self._backend_class: type[Backend] = pkgutil.resolve_name(spec.config.engine.driver)
        self._label = STARTING_LABEL  # that the server has while `loaded_weights` are known
        self._freed = False  # whether it may hold none of the model, not even the parts that an update can leave out
        self._stranger: str | None = None  # the path that an attached server started with, if not the run's model
        self._nccl: NcclSetup | None = None
        self._request_ids: dict[Request, str] = {}  # of the requests that the server has
        self._warned_of_lost_routing = False

    # Sampling and scoring

    async def sample(self, request: Request) -> Response:
        empty_replies = 0
        stray_tokens = 0
        while True:
            # Versions never fall within a sample, though the engine that it came from may have been ahead.
            least_version = int(request.begun.versions[-1]) if request.begun else request.least_version
            weights = await self.ready_for(request.lineage, least_version)
            if request.interrupted:
                raise Interrupted
            changed = self._changed
            label = self._label
            tokens_left = request.sampling.max_new_tokens - request.made
            segment = await self._next_segment(request, empty_replies)
            if not segment or (self.loaded_weights and self.loaded_weights.lineage != request.lineage):
                continue  # its queue is full, or a rewind has outrun this sample's abort
            if not len(segment.ids):
                if not changed.is_set() and not request.interrupted:  # nothing that we did explains it
                    empty_replies = await self._after_an_empty_reply(empty_replies)
                continue
            self._check(segment, tokens_left)
            if weights.adapter and any(span.version != label for span in segment.spans):
                continue  # it waited out an update of the full weights, and then ran with the old adapter on them
            if request.sampling.routed_experts and self._may_be_rerouted(segment, request, weights):
                self._warn_of_lost_routing()
                continue
            part = await self._with_versions(segment, request, weights)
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
            if request.begun or segment.text is None:  # a character or a stop string may straddle two segments
                await asyncio.to_thread(decode_and_cut, whole, request.sampling, self.spec.decode)
            elif not whole.text:
                await self._check_needs_no_text(whole, request.sampling)
            return whole

    def interrupt(self, request: Request) -> None:
        request.interrupted = True
        if request in self._request_ids and not self.clock.halted:  # in an update it would lose its latest tokens
            self._monitor.abort(self._request_ids[request])

    async def score(
        self, prompt_ids: Ids, response_ids: Ids, *, images: Sequence[bytes] = (), vision: Vision | None = None
    ) -> Floats:
        """Returns the log-prob of each token of the response, at temperature 1. A `Refusal` blames these tokens."""
        ids = np.concatenate([prompt_ids, response_ids])
        while True:
            try:
                logprobs = await self.backend.score(ids, len(prompt_ids), images, vision)
            except Refusal as refusal:
                await _wait_out_a_full_queue(refusal)
                continue
            if len(logprobs) != len(response_ids):
                raise EngineFault("it scored other tokens than it was given")
            if not (logprobs <= MAX_LOGPROB).all():
                raise EngineFault("it gave a log-prob that is above 0, or not finite")
            return logprobs

    async def _next_segment(self, request: Request, empty_replies: int) -> Segment | None:
        """Asks for the rest of the response. Returns None if the engine's queue is full."""
        sampling = request.sampling
        asked = SegmentRequest(
            id=new_request_id(),
            context=np.concatenate([request.prompt_ids, request.begun.ids]) if request.begun else request.prompt_ids,
            max_new_tokens=sampling.max_new_tokens - request.made,
            sampling=sampling,
            stop_token_ids=[*sampling.stop_token_ids, *(request.vision.placeholders if request.vision else ())],
            seed=request.seed,
            made=request.made,
            images=request.images,
            vision=request.vision,
            routed_from=_first_unrouted(request) if sampling.routed_experts else None,
        )
        self._request_ids[request] = asked.id
        try:
            with self._adapters.applied_to(asked):
                return await self._monitor.generate(asked, empty_replies)
        except Refusal as error:
            refusal = error
        finally:
            del self._request_ids[request]
        await _wait_out_a_full_queue(refusal)
        return None

    async def _after_an_empty_reply(self, earlier: int) -> int:
        """Probes the engine, and returns the number of empty replies in a row."""
        if earlier + 1 == MAX_EMPTY_REPLIES:
            raise EngineFault(f"{MAX_EMPTY_REPLIES} replies in a row had no tokens")
        await self.probe()
        return earlier + 1

    def _check(self, segment: Segment, asked: int) -> None:
        made = len(segment.ids)
        if made > asked or segment.finish not in ("stop", "length", "abort"):
            raise EngineFault(f"asked for {asked} tokens, it gave {made} and finished with {segment.finish!r}")
        ids = segment.ids.view(np.uint32)  # so that a negative id is too large
        if int(ids[ids.argmax()]) >= (self.spec.vocabulary or NO_LIMIT):
            raise EngineFault("it gave a token id outside the vocabulary")

    async def _check_needs_no_text(self, response: Response, sampling: SamplingConfig) -> None:
        is_only_an_end = len(response.ids) == 1 and response.finish_reason == "stop"  # which needs no tokenizer
        if not is_only_an_end and await asyncio.to_thread(has_text, response, sampling, self.spec.decode):
            raise EngineFault(f"it gave no text for {len(response.ids)} tokens. Was it started without its tokenizer?")

    async def _with_versions(self, segment: Segment, request: Request, sent_to: Weights) -> Response | None:
        """Gives each token its version. A subclass returns None for tokens that are to be made again."""
        versions = np.empty(len(segment.ids), np.int32)
        covered = 0
        oldest = NO_LIMIT
        for span in segment.spans:
            version = sent_to.version if sent_to.adapter else self._version_of(span.version, request.lineage)
            if version is not None and not segment.spans_are_exact:
                version = min(version, sent_to.version)  # any token may be as old as the request
            if span.start <= covered < span.end and version is not None:
                versions[span.start : span.end] = version
                covered = span.end
                oldest = min(oldest, version)
        if covered < len(versions) or oldest < request.least_version:
            labels = [span.version for span in segment.spans]
            raise EngineFault(f"it labelled tokens {labels}, where version {request.least_version} or later is due")
        # After a pause that keeps the cache, a few tokens of the old weights may have the new label.
        if (lag := self.can.tokens_in_flight) and (self.keeps_cache or self.config.engine.observe_only):
            versions = np.concatenate([np.full(lag, min(oldest, sent_to.version), np.int32), versions])[:-lag]
            oldest = int(versions[0])
        return Response(
            ids=segment.ids,
            logprobs=segment.logprobs,
            versions=versions,
            oldest_version=oldest,
            text=segment.text or "",
            finish_reason="stop" if segment.finish == "stop" else "length",
            per_token=segment.per_token,
            routed_experts=self._routing(segment, request) if request.sampling.routed_experts else None,
        )

    def _routing(self, segment: Segment, request: Request) -> Array:
        assert self.spec.experts
        rows = len(request.prompt_ids) + request.made + len(segment.ids) - 1 - _first_unrouted(request)
        return routing_in(segment.routed_experts, rows, self.spec.experts, self.config.engine.advice.get("routing", ""))

    def _may_be_rerouted(self, segment: Segment, request: Request, sent_to: Weights) -> bool:
        """Whether the request may have stayed in the server during an update, which overwrites its routing."""
        if segment.spans_are_exact:
            return len(segment.spans) > 1
        if segment.never_retracted or not self.config.engine.observe_only:
            return False
        return self._version_of(segment.spans[0].version, request.lineage) != sent_to.version

    def _warn_of_lost_routing(self) -> None:
        if not self._warned_of_lost_routing:
            self._warned_of_lost_routing = True
            _log.warning(
                "Tokens that span an update of %s have lost their routed experts, and are made again. Have the trainer "
                "pause it with the mode abort (in Miles, --pause-generation-mode abort), so that they are kept.",
                self.api.url,
            )

    def _label_of(self, weights: Weights) -> str:
        """Returns a label that names the run too, so that another run's label on an attached server is not trusted."""
        return f"{self.spec.run_id}.{weights.lineage}.{weights.version}"

    def _version_of(self, label: str, lineage: int) -> int | None:
        """Returns the version that a label names, or None if it is of another run or lineage."""
        if label == STARTING_LABEL:
            return self.config.start_step if lineage == 0 else None
        version = label.removeprefix(f"{self.spec.run_id}.{lineage}.")
        return int(version) if version != label and version.isdecimal() else None

    # Updates and pauses

    async def load(self, weights: Weights) -> None:
        if weights.adapter and self.loaded_weights and _same_files(self.loaded_weights, weights):
            await self._adapters.load(self.spec.adapters / weights.adapter.name)
            self.loaded_weights = weights
            self.halt(bool(self.paused))
            return
        try:
            await self._load_folder(weights)
        except Refusal as refusal:
            if self._stranger and weights.origin == "model":
                raise self._stranger_error(refusal) from None
            raise

    async def begin_transfer(self, role: TransferRole) -> None:
        if role.rendezvous:
            await self.backend.join_group(role)
        await self._begin_update(leaves_gaps=role.weights.partial or self.can.tensors_leave_gaps)
        await self.backend.begin_tensors()

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> None:
        await self.backend.receive_tensors(tensors, self._label_of(weights))

    async def end_transfer(self, weights: Weights | None) -> None:
        await self.backend.end_tensors(self._label_of(weights) if weights else None)
        if weights:
            await self._end_update(weights)

    async def set_pause(self, mode: PauseMode | None) -> None:
        if mode == "release" and self.can.no_release:
            raise Refusal(self.can.no_release)
        if self.paused == "release":
            await self.backend.restore_memory(only_weights=False)
        if mode:
            self.halt(True)
            await self.backend.pause("abort")  # open samples keep their tokens, in the worker
            self.paused = mode
            if mode == "release":
                await self.backend.release_memory()
                if self.can.release_loses_weights:
                    self.forget_weights()
                    self._freed = True
        elif self.paused:
            self.paused = None
            if self.loaded_weights:
                await self._go_on(self.loaded_weights)
        else:  # the pause was refused
            self.halt(not self.loaded_weights)

    async def _load_folder(self, weights: Weights) -> None:
        if self.can.no_folders:
            raise Refusal(self.can.no_folders)
        await self.check_files(weights)
        await self._begin_update(leaves_gaps=weights.partial)
        await self.backend.load_folder(weights.path or await self.starting_model(), self._label_of(weights.base))
        await self.check_files(weights)  # it may have been rewritten while it was read
        if weights.adapter:
            await self._adapters.load(self.spec.adapters / weights.adapter.name)
        await self._end_update(weights)

    async def _begin_update(self, *, leaves_gaps: bool) -> None:
        """Stops generation for an update. Open requests stay in the server if they can, and else return.

        `leaves_gaps` is whether the update leaves some weights as the starting model has them.
        """
        if self.paused == "release":
            await self.backend.restore_memory(only_weights=True)
        self.halt(True)
        # Requests must go on without their adapters, and a request that stayed would have its routing overwritten.
        must_return = self._adapters.in_use or self.spec.experts or (self.can.must_drain and not self.keeps_cache)
        if not self.paused:
            try:
                await self.backend.pause("abort" if must_return else "keep" if self.keeps_cache else "recompute")
            except Refusal:
                self.halt(not self.loaded_weights)
                raise
        self.forget_weights()
        self._adapters.retire()
        await self.backend.begin_update(keep_cache=self.keeps_cache)
        if leaves_gaps and self._freed:
            if self.can.no_folders:
                advice = self.config.engine.advice.get("release", "")
                raise Refusal(
                    f"a release has lost weights that this update leaves out, and {self.can.no_folders}. {advice}"
                )
            await self.backend.load_folder(await self.starting_model(), UNKNOWN_LABEL)
            await self.check_files(Weights(self.config.start_step))

    async def _end_update(self, weights: Weights) -> None:
        self._label = self._label_of(weights.base)
        self._freed = False
        self._stranger = None
        await self._go_on(weights)

    async def _go_on(self, weights: Weights) -> None:
        if not self.paused:
            await self.backend.resume()
        self.loaded_weights = weights
        self.halt(bool(self.paused))

    # Starting, attaching and watching

    def command(self, model: str) -> ServerCommand:
        return self._backend_class.command(self.spec, model)

    async def starting_model(self) -> str:
        if self.spec.url:  # it may be on another machine
            return self.config.model
        return str(await asyncio.to_thread(folder_of, self.config.model, with_weights=True))

    async def connect(self) -> EngineInfo:
        # An attached server may have been restarted, which its label would not show, so any adapter is loaded again.
        self.loaded_weights = self.loaded_weights and self.loaded_weights.base
        self._adapters = Adapters(lambda: self.backend, lambda request_id: self._monitor.abort(request_id))
        info = await super().connect()
        self._monitor = Monitor(self, self.backend)
        if self._process and info.device == "cuda":
            info.nccl = self._nccl = self._nccl or await nccl_setup_of(self._process)
            if self.can.no_rocm and await has_rocm(self._process):
                raise EngineUnusable(f"engine.args: {self.can.no_rocm}.")
        return info

    def _api_for(self, url: str, keys: Keys) -> Api:
        self.backend = self._backend_class(self.spec, url, keys)
        return self.backend.api

    async def _inspect(self) -> EngineInfo:
        served = await self.backend.served_model()
        self.can = await self.backend.inspect()
        if self.spec.url:
            await self._identify(served)
        if not self.loaded_weights or served.label != self._label or self._stranger:
            # A failed update changes the weights, but not their label.
            as_started = served.label == STARTING_LABEL and not self._touched and not self._stranger
            self.loaded_weights = Weights(self.config.start_step) if as_started else None
            lost = self.can.release_loses_weights or self.started_on_other_weights
            self._freed = bool(self._stranger) or (not self.loaded_weights and lost)
            self._label = served.label
        if not self.paused:
            await self.backend.make_ready(weights_known=bool(self.loaded_weights))
            try:
                await self._check_works()
            except Refusal as refusal:
                # A backend may leave a server paused whose update broke off. The next load resumes it.
                if refusal.status != 503 or self.loaded_weights:
                    raise
        return self._info()

    def _info(self) -> EngineInfo:
        can = self.can
        slots = min(can.slots or _SLOTS_IF_UNKNOWN, MAX_AUTOMATIC_CONCURRENCY)
        return EngineInfo(
            capacity=self.config.engine.concurrency or slots + slots // 16,  # a few wait there, so that no slot idles
            loaded_weights=self.loaded_weights,
            paused=self.paused,
            context=can.context,
            ranks=can.ranks,
            device=can.device,
            memory=can.memory,
            no_tensors=can.no_tensors,
            no_nccl=can.no_nccl,
        )

    async def _check_works(self) -> None:
        probe = one_token_request(SamplingConfig())
        with self._adapters.applied_to(probe):
            segment = await self.backend.generate(probe)
        if not len(segment.ids) and not self.clock.halted:
            raise EngineFault(f"{self.api.url} answers, but makes no tokens")

    async def _check_identity(self) -> None:
        loaded_weights = self.loaded_weights
        changed = self._changed
        try:
            served = await self.backend.served_model()
        except (EngineFault, Refusal):
            await self.probe()  # one dropped connection proves nothing
            return
        if loaded_weights and not changed.is_set() and served.label != self._label:
            raise EngineFault(f"{self.api.url} was restarted, or someone else changed its weights")

    async def _identify(self, served: ServedModel) -> None:
        """Refuses an attached server with another architecture, and notes whether it started with other weights."""
        model = self.config.model
        if difference := await asyncio.to_thread(other_architecture, served, model):
            raise EngineUnusable(f"{self.api.url} serves {served.path}, which is not {model}: {difference}.")
        is_stranger = served.label == STARTING_LABEL and not await asyncio.to_thread(started_with, served, model)
        self._stranger = served.path if is_stranger else None

    def _stranger_error(self, cause: object) -> EngineUnusable:
        """Returns the error for a server that started with other weights, and cannot be given the run's model."""
        model = self.config.model
        return EngineUnusable(
            f"{self.api.url} serves {self._stranger}, and cannot be given {model} in its place: {cause}. Start it with "
            f"that model. If it has the same weights in a folder that only it can see, add --served-model-name {model}"
        )


async def _wait_out_a_full_queue(refusal: Refusal) -> None:
    """Waits briefly after 429 or 503. It re-raises 400 and 413, and treats any other status as an engine fault."""
    if refusal.status in (400, 413):
        raise refusal
    if refusal.status not in (429, 503):
        raise EngineFault(str(refusal)) from None
    await asyncio.sleep(FULL_QUEUE_SECONDS)


def _same_files(one: Weights, other: Weights) -> bool:
    return (one.origin, one.path, one.fingerprint) == (other.origin, other.path, other.fingerprint)


def _first_unrouted(request: Request) -> int:
    """Returns the first position whose routing is unknown. The newest token has not been an input, so it has none."""
    return len(request.prompt_ids) + request.made - 1 if request.begun else request.routed_from


def _take_back_the_last_token(whole: Response, request: Request) -> None:
    """Drops a sampled image token, to draw again. With no image it would hang a request and fail the trainer."""
    whole.cut(len(whole.ids) - 1)
    whole.finish_reason = "length"
    request.begun = whole if len(whole.ids) else None
    request.seed = seeds.sample_seed(seeds.derive("again", request.seed), 0)
