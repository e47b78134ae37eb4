"""vLLM's routes, as a `Backend`."""

import asyncio
import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from rollout_service.config.sampling import SamplingConfig
from rollout_service.core.messages import EngineLoad, TransferRole
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.tokens.backend import (
    MAX_LOGPROB,
    UNKNOWN_LABEL,
    Capabilities,
    OpenRequests,
    Segment,
    SegmentRequest,
    ServedModel,
    Span,
    new_request_id,
    one_token_request,
)
from rollout_service.engines.vllm.command import server_command
from rollout_service.engines.vllm.settings import ServerSettings, samplings_of
from rollout_service.images.vision import Vision
from rollout_service.protocol import TensorSpec
from rollout_service.records import Floats, Ids

T = TypeVar("T")
ABORT_AGAIN_SECONDS = 0.1
_GENERATE = "inference/v1/generate"
_ID_PREFIX = "generate-tokens-"  # vLLM puts it before a request's id, and an abort without it does nothing
_NOT_FINITE = -9999  # vLLM sends this log-prob for a NaN or for minus infinity
_KEY_ADVICE = "Set VLLM_API_KEY to the server's key."
_NO_IMAGES = "engine.kind vllm takes no images"
_LOAD_METRICS = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "iteration_tokens_total_count")
_METRICS = "metrics/?" + "&".join(f"name[]=vllm:{name}" for name in _LOAD_METRICS)  # a tenth of the time of all
_METRIC_LINE = re.compile(r"^vllm:(\w+)\{.*\} (\S+)$", re.MULTILINE)
# Each key that changes the distribution is sent, so that no default of the server's or of the model's files counts.
_PLAIN_SAMPLING = {"n": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


class _Token(Struct, gc=False):
    token_id: int
    logprob: float


class _Logprobs(Struct):
    content: list[_Token] | None = None


class _Choice(Struct):
    finish_reason: str
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**31)]]
    logprobs: _Logprobs | None = None
    weight_versions: list[Span] | None = None


class _Generated(Struct):
    choices: tuple[_Choice]


class _Scored(Struct):
    choices: tuple[dict[str, Any]]
    prompt_logprobs: list[dict[int, dict[str, Any]] | None] | None = None


class _Tokenized(Struct):
    tokens: list[int]


class _Model(Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # of an adapter


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]  # the served model, and then the adapters


class _VllmApi(Api):
    async def control(self, route: str, **body: object) -> bytes:
        """Posts on a connection of its own. vLLM closes one after a 500 without saying so, and a reuse would fail."""
        with contextlib.closing(_VllmApi(self.url, self.keys, _KEY_ADVICE)) as once:
            return await once.post(route, body)

    def error_for(self, route: str, status: int, reply: bytes) -> Refusal | EngineFault:
        if status == 404 and route.startswith(("weight_info", "server_info")):
            return EngineUnusable(f"{self.url} has no /{route}. It must be vLLM 0.35, with VLLM_SERVER_DEV_MODE=1")
        if status == 503 and route == _GENERATE:  # it is paused, or its queue is full
            return Refusal(f"/{route} answered 503: {self.quote(reply)}", status)
        # A worker that turns down weights or an adapter raises, which comes as a 500 from a server that lives on.
        if status == 500 and (b"method failed" in reply or route == "v1/load_lora_adapter"):
            return Refusal(f"/{route}: {self.quote(reply)}")
        return super().error_for(route, status, reply)


class VllmBackend:
    """The routes of one vLLM server. `Backend` says what each method does."""

    command = staticmethod(server_command)

    def __init__(self, spec: EngineSpec, url: str, keys: Keys) -> None:
        self.api: Api = _VllmApi(url, keys, _KEY_ADVICE)
        self._spec = spec
        self._settings: ServerSettings | None = None  # from `inspect` on
        self._open: set[str] = set()  # the ids of the requests that have not returned
        self._was_broken_off = False  # whether the update before the present one failed halfway

    async def served_model(self) -> ServedModel:
        label = await self._label()
        model = (await self._models())[0]
        return ServedModel(label=label, path=model.root, name=model.id)

    async def inspect(self) -> Capabilities:
        report = await self.api.get("server_info?config_format=json")
        try:
            settings = ServerSettings.of(report)
            cause = settings.why_unusable(self._spec)
            capabilities = settings.capabilities(self._spec)
        except (KeyError, TypeError) as error:
            raise EngineUnusable(f"{self.api.url}/server_info lacks {error}, which vLLM 0.35 reports") from None
        if cause:
            raise EngineUnusable(f"{self.api.url}: {cause}.")
        self._settings = settings
        return capabilities

    async def make_ready(self, *, weights_known: bool) -> None:
        if not weights_known and await self._label() == UNKNOWN_LABEL:
            # In the middle of an update its parameters may have no memory, and a request would kill it.
            await self.pause("abort")
            if (await self.api.get("is_sleeping")).get("is_sleeping"):
                await self.restore_memory(only_weights=False)
            return
        await self.api.control("wake_up")
        await self.resume()
        await self._check_extension()

    async def generate(self, request: SegmentRequest) -> Segment:
        if request.images:
            raise Refusal(_NO_IMAGES)
        sampling = request.sampling
        length = len(request.context) + request.max_new_tokens
        if self._settings and length > self._settings.context:  # vLLM would end the response early, without a word
            raise Refusal(f"a prompt and response of {length} tokens exceed its context of {self._settings.context}")
        parameters = _PLAIN_SAMPLING | {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "max_tokens": request.max_new_tokens,
            "seed": request.seed,  # a draw depends on the seed and the position, so a continued response repeats none
            "stop": sampling.stop,
            "stop_token_ids": request.stop_token_ids,
            "detokenize": bool(sampling.stop),
            "logprobs": 0,
        }
        [choice] = (await self._ask(request.id, request.context, parameters, request.adapter, _Generated)).choices
        tokens = (choice.logprobs and choice.logprobs.content) or []
        if [token.token_id for token in tokens] != choice.token_ids:
            raise EngineFault(f"/{_GENERATE} gave the log-probs of other tokens than its ids")
        return Segment(
            ids=np.array(choice.token_ids, np.int32),
            logprobs=_checked([token.logprob for token in tokens]),
            spans=choice.weight_versions or [],
            finish=choice.finish_reason,
        )

    async def abort(self, request_id: str) -> None:
        """Repeats the abort until the request has returned, since vLLM forgets one that comes before its request."""
        while True:
            await self.api.post("abort_requests", {"request_ids": [_ID_PREFIX + request_id]})  # [] would abort all
            await asyncio.sleep(ABORT_AGAIN_SECONDS)
            if request_id not in self._open:
                return

    async def read_load(self) -> EngineLoad:
        text = (await self.api.request(_METRICS, None, self.api.keys.api)).decode(errors="replace")
        metrics = dict(_METRIC_LINE.findall(text))
        try:
            running, waiting, used_share, steps = (float(metrics[name]) for name in _LOAD_METRICS)
        except (KeyError, ValueError):
            raise EngineFault("/metrics does not show its load. Was it started with --disable-log-stats?") from None
        memory = (self._settings and self._settings.memory) or 0
        return EngineLoad(
            running=int(running), waiting=int(waiting), used_tokens=round(used_share * memory), steps=int(steps)
        )

    async def score(self, ids: Ids, start: int, images: Sequence[bytes], vision: Vision | None) -> Floats:
        if images:
            raise Refusal(_NO_IMAGES)
        # vLLM must have room to draw a token. So the last id is not sent, but asked for as a candidate for that draw.
        *scored, last = ids[start:].tolist()
        parameters = _PLAIN_SAMPLING | {
            "temperature": 1,
            "top_p": 1,
            "top_k": 0,
            "max_tokens": 1,
            "detokenize": False,
            "logprobs": 1,
            "logprob_token_ids": [last],
        }
        if scored:  # with the cache, the samples of a group share the work on their prompt
            parameters |= {"prompt_logprobs": 0, "prompt_logprob_start": start - 1, "skip_reading_prefix_cache": False}
        reply = await self._ask(new_request_id(), ids[:-1], parameters, None, _Scored)
        if reply.choices[0].get("finish_reason") == "abort":
            raise Refusal("someone paused it", 503)
        try:
            rows = (reply.prompt_logprobs or [])[start:]
            logprobs = [(row or {})[token]["logprob"] for token, row in zip(scored, rows, strict=True)]
            candidates = reply.choices[0]["logprobs"]["content"][0]["top_logprobs"]
            return _checked([*logprobs, {each["token_id"]: each["logprob"] for each in candidates}[last]])
        except (LookupError, TypeError, ValueError):
            raise EngineFault(f"/{_GENERATE} scored other tokens than it was given") from None

    async def tokenize(self, texts: list[str]) -> list[list[int]]:
        replies = [await self.api.post("tokenize", {"prompt": text, "add_special_tokens": False}) for text in texts]
        return [_decoded(reply, _Tokenized, "tokenize").tokens for reply in replies]

    async def pause(self, open_requests: OpenRequests) -> None:
        mode = "abort" if open_requests == "abort" else "keep"
        await self.api.control(f"pause?mode={mode}&clear_cache={str(open_requests != 'keep').lower()}")

    async def resume(self) -> None:
        await self.api.control("resume")

    async def release_memory(self) -> None:
        await self.api.control("sleep?level=1")  # the weights move to the host's memory, and are not lost

    async def restore_memory(self, *, only_weights: bool) -> None:
        await self.api.control("wake_up?tags=weights" if only_weights else "wake_up")
        await self.pause("abort")  # a server that has all its memory back resumes by itself

    async def begin_update(self, *, keep_cache: bool) -> None:
        """Clears the cache and the label, since new weights by themselves change neither."""
        self._was_broken_off = await self._label() == UNKNOWN_LABEL
        await self._set_label(UNKNOWN_LABEL)
        if not keep_cache:
            reply = await self.api.control("reset_prefix_cache?reset_running_requests=true")
            if not _decoded(reply, dict[str, bool], "reset_prefix_cache").get("success"):
                raise Refusal("it could not clear its prefix cache")

    async def load_folder(self, path: str, label: str) -> None:
        if self._was_broken_off:
            # vLLM may count the tensors of the broken update towards this one, and mix the two. A second load is clean.
            await self.end_tensors(None)
            with contextlib.suppress(Refusal):
                await self._reload(path)
        await self._reload(path)
        self._was_broken_off = False
        await self._set_label(label)

    async def join_group(self, role: TransferRole) -> None:
        assert role.rendezvous
        where = {field: getattr(role.rendezvous, field) for field in ("name", "address", "port", "backend")}
        ranks = {"first_rank": role.rank, "world_size": role.world_size}
        await self.api.control("init_weight_transfer_engine", init_info=where | ranks)

    async def begin_tensors(self) -> None:
        if self._was_broken_off:
            await self.end_tensors(None)
        await self.api.control("start_weight_update")

    async def receive_tensors(self, tensors: list[TensorSpec], label: str) -> None:
        bucket = {
            "names": [tensor.name for tensor in tensors],
            "dtypes": [tensor.dtype for tensor in tensors],
            "shapes": [tensor.shape for tensor in tensors],
        }
        await self.api.control("update_weights", update_info=bucket)

    async def end_tensors(self, label: str | None) -> None:
        if label:
            await self.api.control("finish_weight_update", weight_version=label)
            return
        with contextlib.suppress(Refusal):  # it objects to the missing tensors, or has ended the transfer already
            await self.api.control("finish_weight_update")

    async def load_adapter(self, name: str, folder: Path) -> Collection[str]:
        await self.api.control("v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
        return [model.id for model in await self._models() if model.parent]

    async def unload_adapter(self, name: str) -> None:
        await self.api.control("v1/unload_lora_adapter", lora_name=name)

    async def _ask(self, request_id: str, ids: Ids, parameters: object, adapter: str | None, reply: type[T]) -> T:
        body = {"request_id": request_id, "token_ids": ids, "sampling_params": parameters, "model": adapter}
        self._open.add(request_id)
        try:
            data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
            return _decoded(await self.api.request(_GENERATE, data, self.api.keys.api), reply, _GENERATE)
        finally:
            self._open.discard(request_id)

    async def _check_extension(self) -> None:
        """Raises `EngineUnusable` if the run truncates, and our extension fails to keep that out of the log-probs."""
        assert self._settings
        if not self._settings.processes_logprobs or not any(each.truncates for each in samplings_of(self._spec)):
            return
        segment = await self.generate(one_token_request(SamplingConfig(temperature=2, top_k=1)))
        if (segment.logprobs >= 0).any():  # only after the truncation is the token certain
            raise EngineUnusable(
                f"{self.api.url} gives log-probs from after sampling.top_p and top_k in spite of our extension, which "
                "is written for vLLM 0.35. Use that version, or sample without top_p and top_k"
            )

    async def _label(self) -> str:
        return str((await self.api.get("weight_info")).get("weight_version"))

    async def _set_label(self, label: str) -> None:
        await self.api.control("update_weight_version", new_version=label)

    async def _reload(self, path: str) -> None:
        await self.api.control("collective_rpc", method="reload_weights", kwargs={"weights_path": path})

    async def _models(self) -> list[_Model]:
        return _decoded(await self.api.request("v1/models", None, self.api.keys.api), _Models, "v1/models").data


def _decoded(reply: bytes, kind: type[T], route: str) -> T:
    try:
        return msgspec.json.decode(reply, type=kind)
    except msgspec.DecodeError as error:
        raise EngineFault(f"/{route} gave a malformed reply: {error}") from None


def _checked(values: list[float]) -> Floats:
    """Returns the log-probs as an array. Raises `EngineFault` if one is above 0, or was not finite."""
    logprobs = np.array(values, np.float32)
    if len(values) and not _NOT_FINITE < logprobs.min() <= logprobs.max() <= MAX_LOGPROB:
        raise EngineFault(f"/{_GENERATE} gave a log-prob that is above 0, or not finite")
    return logprobs
