"""The routes of SGLang's language server."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson

from rollout_service.config.engines.sglang import SglangConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.core.messages import EngineLoad, TransferRole
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.server_process import ServerCommand
from rollout_service.engines.sglang.command import language_server
from rollout_service.engines.sglang.limits import Settings, capabilities_of
from rollout_service.engines.sglang.replies import load_in, scores_in, segment_in
from rollout_service.engines.tokens.backend import (
    STARTING_LABEL,
    UNKNOWN_LABEL,
    Backend,
    Capabilities,
    OpenRequests,
    Segment,
    SegmentRequest,
    ServedModel,
    new_request_id,
    one_token_request,
)
from rollout_service.images.sources import data_url
from rollout_service.images.vision import Vision
from rollout_service.protocol import TensorSpec
from rollout_service.records import RENORMALIZED, Floats, Ids

IDLE_TRIES = 80
IDLE_RETRY_SECONDS = 0.25
_MEMORY_TAGS = frozenset({"weights", "kv_cache", "cuda_graph"})
_PAUSE_MODES = {"abort": "abort", "recompute": "retract", "keep": "in_place"}
_KEY_ADVICE = (
    "Set SGLANG_API_KEY and SGLANG_ADMIN_API_KEY to the server's keys; "
    "SGLang 1.0 takes weight updates only if it was started with an admin key"
)
_log = logging.getLogger(__name__)


class _Tokenized(msgspec.Struct):
    tokens: list[list[int]]


class _Loaded(msgspec.Struct):
    loaded_adapters: dict[str, object] = {}


class SglangApi(Api):
    """The client for SGLang's servers, which report some refusals with the status 200 or 503."""

    def __init__(self, url: str, keys: Keys) -> None:
        super().__init__(url, keys, _KEY_ADVICE)

    async def control(self, route: str, **body: object) -> bytes:
        reply = await super().control(route, **body)
        if b'"success":false' in reply.replace(b" ", b""):
            raise Refusal(f"/{route}: {self.quote(reply)}")
        return reply

    def error_for(self, route: str, status: int, reply: bytes) -> Refusal | EngineFault:
        if status == 503 and b"queue is full" in reply:
            return Refusal(f"/{route} answered {status}: {self.quote(reply)}", status)
        return super().error_for(route, status, reply)


class SglangBackend(Backend):
    def __init__(self, spec: EngineSpec, url: str, keys: Keys) -> None:
        self.api = SglangApi(url, keys)
        self.renormalizes: Collection[tuple[float, int | None]] = ()  # each top-p and top-k with such log-probs
        self._spec = spec
        # The embedded engine has neither of SGLang's own keys, and gets their defaults.
        self._options = spec.config.engine if isinstance(spec.config.engine, SglangConfig) else SglangConfig()
        self._settings: Settings = {}
        self._flush_cache = True  # in the present update
        self._group: str | None = None  # the name of the process group that it shares with the trainer
        self._released: frozenset[str] = frozenset()  # the tags of the memory that has yet to be resumed

    @staticmethod
    def command(spec: EngineSpec, model: str) -> ServerCommand:
        return language_server(spec, model)

    async def served_model(self) -> ServedModel:
        info = await self.api.get("model_info")
        return ServedModel(
            label=str(info.get("weight_version", STARTING_LABEL)),
            path=info.get("model_path"),
            name=info.get("served_model_name"),
            model_type=info.get("model_type"),
            architectures=info.get("architectures"),
        )

    async def inspect(self) -> Capabilities:
        self._settings = await self.api.get("server_info")
        if self._spec.model and self._spec.model.quantization:  # SGLang need not report that of a checkpoint
            self._settings["quantization"] = self._spec.model.quantization
        return capabilities_of(self._spec, self._settings, self.api.url)

    async def make_ready(self, *, weights_known: bool) -> None:
        leftovers = {
            "resume_memory_occupation": self._settings.get("enable_memory_saver"),
            "end_weight_update": not weights_known,
            "continue_generation": True,
        }
        for route in filter(leftovers.get, leftovers):
            with contextlib.suppress(Refusal):
                await self.api.control(route)
        if self._options.renormalized_logprobs and not self._spec.only_scores:
            await self._try_renormalizing()

    async def generate(self, request: SegmentRequest) -> Segment:
        sampling = request.sampling
        parameters: dict[str, object] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": request.max_new_tokens,
        }
        if request.seed is not None and self._options.seeds:
            parameters["sampling_seed"] = request.seed
        if sampling.stop:
            parameters["stop"] = sampling.stop
        if request.stop_token_ids:
            parameters["stop_token_ids"] = request.stop_token_ids
        body: dict[str, Any] = {"rid": request.id, "sampling_params": parameters}
        if request.adapter:
            body["lora_path"] = request.adapter
        if sampling.truncates and (sampling.top_p, sampling.top_k) in self.renormalizes:
            body["return_sampling_mask"] = True
        if request.routed_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": request.routed_from}
        encoded = _encoded(body, request.context, request.images, request.vision)
        answer = await self.api.request("generate", encoded, self.api.keys.api)
        segment = segment_in(answer, request.context if request.images else None)
        # A batch has a column only if all its samples do, so a set that truncates nothing has this one too.
        if self.renormalizes and not sampling.truncates:
            logprobs = segment.logprobs
            segment.per_token[RENORMALIZED] = logprobs if sampling.temperature else np.zeros_like(logprobs)
        return segment

    async def abort(self, request_id: str) -> None:
        await self.api.control("abort_request", rid=request_id)

    async def read_load(self) -> EngineLoad:
        return load_in(await self.api.request("v1/loads", None, self.api.keys.api))

    async def score(self, ids: Ids, start: int, images: Sequence[bytes], vision: Vision | None) -> Floats:
        body = {"rid": new_request_id(), "sampling_params": {"max_new_tokens": 0}, "logprob_start_len": start - 1}
        answer = await self.api.request("generate", _encoded(body, ids, images, vision), self.api.keys.api)
        return scores_in(answer, ids[start:], ids if images else None)

    async def tokenize(self, texts: list[str]) -> list[list[int]]:
        reply = await self.api.post("tokenize", {"prompt": texts, "add_special_tokens": False})
        try:
            return msgspec.json.decode(reply, type=_Tokenized).tokens
        except msgspec.DecodeError:
            raise Refusal("/tokenize did not answer as SGLang does") from None

    async def pause(self, open_requests: OpenRequests) -> None:
        await self.api.control("pause_generation", mode=_PAUSE_MODES[open_requests])

    async def resume(self) -> None:
        await self.api.control("continue_generation")

    async def release_memory(self) -> None:
        self._released = _MEMORY_TAGS
        await self._once_idle("release_memory_occupation", tags=sorted(_MEMORY_TAGS))

    async def restore_memory(self, *, only_weights: bool) -> None:
        if tags := self._released & ({"weights"} if only_weights else _MEMORY_TAGS):
            await self.api.control("resume_memory_occupation", tags=sorted(tags))
            self._released -= tags

    async def begin_update(self, *, keep_cache: bool) -> None:
        self._flush_cache = not keep_cache
        # A hierarchical cache may still be copying to the host, and the update's own flush would get only one try.
        if self._flush_cache and self._settings.get("enable_hierarchical_cache") and not self._released:
            await self._once_idle("flush_cache")

    async def load_folder(self, path: str, label: str) -> None:
        await self.api.control(
            "update_weights_from_disk", model_path=path, weight_version=label, flush_cache=self._flush_cache
        )

    async def join_group(self, role: TransferRole) -> None:
        assert role.rendezvous
        if self._group:
            with contextlib.suppress(Refusal):
                await self.api.control("destroy_weights_update_group", group_name=self._group)
        self._group = role.rendezvous.name
        await self.api.control(
            "init_weights_update_group",
            master_address=role.rendezvous.address,
            master_port=role.rendezvous.port,
            group_name=self._group,
            rank_offset=role.rank,
            world_size=role.world_size,
            backend=role.rendezvous.backend,
        )

    async def begin_tensors(self) -> None:
        await self.api.control("update_weight_version", new_version=UNKNOWN_LABEL, abort_all_requests=False)
        await self.api.control("begin_weight_update", **self._selector)

    async def receive_tensors(self, tensors: list[TensorSpec], label: str) -> None:
        await self.api.control(
            "update_weights_from_distributed",
            names=[tensor.name for tensor in tensors],
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[tensor.shape for tensor in tensors],
            group_name=self._group,
            weight_version=label,
            flush_cache=self._flush_cache,
            **self._selector,
        )

    async def end_tensors(self, label: str | None) -> None:
        await self.api.control("end_weight_update")  # the buckets have brought the label

    async def load_adapter(self, name: str, folder: Path) -> Collection[str]:
        reply = await self.api.control("load_lora_adapter", lora_name=name, lora_path=str(folder))
        return msgspec.json.decode(reply, type=_Loaded).loaded_adapters

    async def unload_adapter(self, name: str) -> None:
        await self.api.control("unload_lora_adapter", lora_name=name)

    @property
    def _selector(self) -> dict[str, str]:
        """The fields that restrict an update to the target model, under speculative decoding."""
        return {"selector": "target"} if self._settings.get("speculative_algorithm") else {}

    async def _once_idle(self, route: str, **body: object) -> None:
        """Repeats a call that SGLang refuses while it is busy, as it can be for a while after its last reply."""
        for tries_left in reversed(range(IDLE_TRIES)):
            try:
                await self.api.control(route, **body)
                return
            except Refusal as refusal:
                if not tries_left or refusal.status != 400:
                    raise
                await asyncio.sleep(IDLE_RETRY_SECONDS)

    async def _try_renormalizing(self) -> None:
        """Turns on renormalized log-probs if the server gives them for every training set, since sets share batches."""
        cuts = {(each.top_p, each.top_k) for each in self._spec.config.training_samplings if each.truncates}
        self.renormalizes = cuts
        try:
            tries = [await self.generate(one_token_request(SamplingConfig(top_p=p, top_k=k))) for p, k in cuts]
            if all(RENORMALIZED in segment.per_token for segment in tries):
                return
        except Refusal:
            pass
        self.renormalizes = ()
        _log.warning(
            "Engine %d cannot give renormalized log-probs for these sampling settings, so samples carry only "
            "those from before top-p and top-k. SGLang 1.0 gives them if sampling.top_k is set, to 4096 at most.",
            self._spec.index,
        )


def _encoded(body: dict[str, Any], ids: Ids, images: Sequence[bytes], vision: Vision | None) -> bytes:
    """Adds the prompt to a body for `/generate`, and encodes it."""
    body |= {"input_ids": ids, "return_logprob": True}
    if images:
        assert vision
        body["input_ids"] = vision.collapsed(ids)  # SGLang wants one token for each image, and hangs on more
        body["image_data"] = [data_url(image) for image in images]
        body["return_prompt_token_ids"] = True
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
