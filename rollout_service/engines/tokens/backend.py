"""The part of a token engine that differs between kinds: how its server is started, and what its routes are.

A backend only translates. `TokenEngine` decides when to call it, and keeps all state about versions and samples.
Any call may raise `EngineFault` if the server is to blame, or `Refusal` if the server works but says no.
"""

import itertools
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct

from rollout_service.config.sampling import SamplingConfig
from rollout_service.core.messages import EngineLoad, TransferRole
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault
from rollout_service.engines.server_process import ServerCommand
from rollout_service.images.vision import Vision
from rollout_service.protocol import TensorSpec
from rollout_service.records import RENORMALIZED, Columns, Floats, Ids

STARTING_LABEL = "default"  # of the weights that a server started with
UNKNOWN_LABEL = "unknown"  # names no version
MAX_LOGPROB = 1e-3  # a certain token's log-prob may be rounded to just above 0
MAX_AUTOMATIC_CONCURRENCY = 512  # a server on a GPU reports thousands of slots, which its memory could never fill

# A server may abort by prefix and remember aborts, so ids have one length and are never used twice.
new_request_id = map(f"{secrets.token_hex(8)}{{:016x}}".format, itertools.count()).__next__

# What a pause does to open requests: they return their tokens, or they stay and recompute or keep their KV cache.
OpenRequests = Literal["abort", "recompute", "keep"]


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What a server says about the weights that it holds. A field is None if it does not say."""

    label: str
    path: str | None = None  # the folder or hub id that it loaded
    name: str | None = None  # under which it serves the model
    model_type: str | None = None
    architectures: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a running server can do. Each `no_` field says why it cannot do something, and what to change."""

    slots: int | None = None  # the most requests that it runs at once
    context: int | None = None  # the most tokens that it takes as input
    memory: int | None = None  # for its KV cache, in tokens
    ranks: int = 1  # its processes that take part in a transfer
    device: str = "cpu"
    no_tensors: str | None = None
    no_nccl: str | None = None
    no_folders: str | None = None
    no_release: str | None = None
    no_rocm: str | None = None  # checked only for a started server, since a server calls AMD's GPUs cuda too
    release_loses_weights: bool = False
    tensors_leave_gaps: bool = False  # whether it has weights that only a folder fills, such as a draft model's
    must_drain: bool = False  # whether open requests must be aborted before its KV cache can be cleared
    tokens_in_flight: int = 0  # a request's tokens that may be computed, but not yet labelled, at a `keep` pause


@dataclass(slots=True, kw_only=True)
class SegmentRequest:
    """One request for tokens: a response from its start, or the rest of one that was interrupted."""

    id: str  # from `new_request_id`
    context: Ids  # the prompt, and the response so far
    max_new_tokens: int
    sampling: SamplingConfig  # for the temperature, top-p, top-k and stop strings
    stop_token_ids: Sequence[int] = ()  # beside the model's own end tokens
    seed: int | None = None  # the same for each segment of a response. None for a probe
    made: int = 0  # the response's tokens at the end of `context`
    adapter: str | None = None  # a name from `load_adapter`
    images: Sequence[bytes] = ()  # PNG files, for which `context` has all the tokens
    vision: Vision | None = None
    routed_from: int | None = None  # the first position whose routed experts are wanted, if any are


def one_token_request(sampling: SamplingConfig) -> SegmentRequest:
    """Returns the cheapest request that shows whether a server can sample with these settings."""
    return SegmentRequest(id=new_request_id(), context=np.zeros(1, np.int32), max_new_tokens=1, sampling=sampling)


class Span(Struct):
    """A segment's tokens from `start` up to `end`, and the label of the weights that made them."""

    version: str  # the label
    start: int
    end: int


@dataclass(slots=True, kw_only=True)
class Segment:
    """The tokens that one request returned. Creating one with impossible log-probs raises `EngineFault`."""

    ids: Ids  # int32, with the stop token
    logprobs: Floats  # float32, after the temperature and before top-p and top-k
    spans: list[Span]
    finish: str  # stop, length or abort
    text: str | None = None  # up to the stop. If it is None, the worker decodes the ids and cuts them at a stop string
    per_token: Columns = field(default_factory=dict)  # further columns, which reach the trainer under their names
    routed_experts: bytes = b""  # little-endian int32 [positions, layers, top k], up to the last token but one
    spans_are_exact: bool = True  # or else the server gave only its label at the request's end
    never_retracted: bool = False  # whether a server without exact spans says that it computed each token only once

    def __post_init__(self) -> None:
        if len(self.logprobs) != len(self.ids):
            raise EngineFault(f"it gave {len(self.logprobs)} log-probs for {len(self.ids)} tokens")
        for values in (self.logprobs, self.per_token.get(RENORMALIZED)):
            # On short arrays, argmax takes a third of the time of max. Both find a NaN.
            if values is not None and len(values) and not values[values.argmax()] <= MAX_LOGPROB:
                raise EngineFault("it gave a log-prob above 0, or one that is not a number")


class Backend(Protocol):
    """The routes of one server. A server that is started again gets a new backend."""

    api: Api

    def __init__(self, spec: EngineSpec, url: str, keys: Keys) -> None: ...

    @staticmethod
    def command(spec: EngineSpec, model: str) -> ServerCommand:
        """Returns how to start a server on the folder `model`."""

    async def served_model(self) -> ServedModel:
        """Asks which weights the server holds. It is called every second, and must answer during a pause."""

    async def inspect(self) -> Capabilities:
        """Reads the server's settings, and changes nothing. Raises `EngineUnusable` if its samples would be wrong."""

    async def make_ready(self, *, weights_known: bool) -> None:
        """Ends any pause, release or update that a dead worker left behind. An observed server is not asked."""

    async def generate(self, request: SegmentRequest) -> Segment:
        """Samples tokens. A `Refusal` with 400 or 413 blames the request, and one with 429 or 503 is retried."""

    async def abort(self, request_id: str) -> None:
        """Makes an open `generate` return the tokens that it has."""

    async def read_load(self) -> EngineLoad:
        """Returns the load of all the server's ranks together."""

    async def score(self, ids: Ids, start: int, images: Sequence[bytes], vision: Vision | None) -> Floats:
        """Returns the log-probs of `ids[start:]` at temperature 1. Refusals are as for `generate`."""

    async def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Encodes each text with the server's tokenizer, and adds no special tokens."""

    async def pause(self, open_requests: OpenRequests) -> None:
        """Returns once the server generates nothing. It may be paused already."""

    async def resume(self) -> None:
        """Ends a pause."""

    async def release_memory(self) -> None:
        """Frees the GPU memory of a paused server."""

    async def restore_memory(self, *, only_weights: bool) -> None:
        """Takes back the released memory, or only the part that holds the weights. Some may be back already."""

    async def begin_update(self, *, keep_cache: bool) -> None:
        """Prepares a paused server for `load_folder` or `begin_tensors`.

        Unless `keep_cache` is set, no KV cache of the old weights may be left when the update ends.
        """

    async def load_folder(self, path: str, label: str) -> None:
        """Loads full weights, and gives them the label."""

    async def join_group(self, role: TransferRole) -> None:
        """Joins the trainer at `role.rendezvous`, in place of any earlier group. The server is still generating."""

    async def begin_tensors(self) -> None:
        """Starts a transfer. It sets `UNKNOWN_LABEL`, so that a worker's death halfway leaves no label to trust."""

    async def receive_tensors(self, tensors: list[TensorSpec], label: str) -> None:
        """Takes one bucket, which the trainer is sending. `label` is the one that `end_tensors` will get."""

    async def end_tensors(self, label: str | None) -> None:
        """Ends a transfer, after which the weights have the label. It is None if the transfer broke off."""

    async def load_adapter(self, name: str, folder: Path) -> Collection[str]:
        """Loads a LoRA adapter while the server generates. Returns the names of all the adapters that it has."""

    async def unload_adapter(self, name: str) -> None:
        """Unloads an adapter that no request uses."""
