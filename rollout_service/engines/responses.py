"""What a worker asks of any kind of engine, what it gets, and how a response is joined and cut."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from rollout_service.config.sampling import SamplingConfig
from rollout_service.images.vision import Vision
from rollout_service.records import NO_VERSION, Array, Columns, FinishReason, Floats, Ids, Tensors, shared_names


class Interrupted(Exception):
    """The request was called back before its end."""


@dataclass(slots=True, kw_only=True)
class Response:
    """What an engine made. `logprobs`, `versions` and `per_token` have an entry per token, or per step of a tensor."""

    ids: Ids
    logprobs: Floats
    versions: Ids
    oldest_version: int  # of the tokens that it made
    text: str
    finish_reason: FinishReason = "stop"
    per_token: Columns = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)
    routed_experts: Array | None = None  # the rows from the request's `routed_from` up to its last token's

    def cut(self, length: int) -> None:
        """Keeps the first tokens. The text is the caller's to cut."""
        if self.routed_experts is not None and length < len(self.ids):
            self.routed_experts = self.routed_experts[: length - len(self.ids)]
        self.ids = self.ids[:length]
        self.logprobs = self.logprobs[:length]
        self.versions = self.versions[:length]
        self.per_token = {name: column[:length] for name, column in self.per_token.items()}


@dataclass(slots=True, kw_only=True, eq=False)
class Request:
    """One turn of one sample, on weights of this lineage that are no older than `least_version`."""

    prompt_ids: Ids  # empty for an engine that makes tensors, which reads `row`
    sampling: SamplingConfig
    seed: int
    lineage: int
    least_version: int
    row: bytes = b""  # the prompt's row, for `wire.decode_row`
    images: Sequence[bytes] = ()  # PNG files, for which `prompt_ids` has all the tokens
    vision: Vision | None = None  # of a model that takes images, whether or not this request has any
    begun: Response | None = None  # the tokens so far, from any engine
    routed_from: int = 0  # the prompt's first tokens have their routed experts from earlier turns
    interrupted: bool = False

    @property
    def made(self) -> int:
        """The number of tokens so far."""
        return len(self.begun.ids) if self.begun else 0


class Output(Struct, kw_only=True):
    """A sample of an engine that makes tensors. It has a log-prob for each step."""

    logprobs: Floats
    tensors: Tensors
    text: str = ""
    finish_reason: FinishReason = "stop"


def joined(parts: list[Response]) -> Response:
    """Joins the parts end to end. A column that some of them lack is left out, since it would have a hole."""
    if len(parts) == 1:
        return parts[0]
    names = shared_names([part.per_token for part in parts])
    routing = [part.routed_experts for part in parts if part.routed_experts is not None]
    return Response(
        ids=np.concatenate([part.ids for part in parts]),
        logprobs=np.concatenate([part.logprobs for part in parts]),
        versions=np.concatenate([part.versions for part in parts]),
        oldest_version=min(part.oldest_version for part in parts),
        text="".join(part.text for part in parts),
        finish_reason=parts[-1].finish_reason,
        per_token={name: np.concatenate([part.per_token[name] for part in parts]) for name in names},
        routed_experts=np.concatenate(routing) if routing else None,
    )


def not_sampled(ids: Ids, text: str, like: Response) -> Response:
    """Wraps tokens that the model did not make, such as a tool's result, with zeros in the columns of `like`."""
    return Response(
        ids=ids,
        logprobs=np.zeros(len(ids), np.float32),
        versions=np.full(len(ids), NO_VERSION, np.int32),
        oldest_version=like.oldest_version,
        text=text,
        per_token={name: np.zeros((len(ids), *each.shape[1:]), each.dtype) for name, each in like.per_token.items()},
    )


def decode_and_cut(whole: Response, sampling: SamplingConfig, decode: Callable[[Ids], str]) -> None:
    """Gives the response the text, and the end at a stop string, that one uninterrupted request would have had."""
    ids = whole.ids
    ends_in_a_stop_token = whole.finish_reason == "stop" and ids[-1] in sampling.stop_token_ids
    whole.text = decode(ids[:-1] if ends_in_a_stop_token else ids)
    stops_at = [whole.text.index(stop) for stop in sampling.stop if stop in whole.text]
    if not stops_at:
        return

    def has_stopped(length: int) -> bool:
        text = decode(ids[:length])
        return any(stop in text for stop in sampling.stop)

    whole.cut(bisect.bisect(range(len(ids) + 1), False, key=has_stopped))
    whole.text = whole.text[: min(stops_at)]
    whole.finish_reason = "stop"


def has_text(response: Response, sampling: SamplingConfig, decode: Callable[[Ids], str]) -> bool:
    """Whether the ids have whole characters before the stop, so that an empty text from the server is wrong."""
    text = decode(response.ids)
    ends = [text.index(stop) for stop in sampling.stop if stop in text]
    if ends:
        text = text[: min(ends)]
    elif response.finish_reason == "stop":
        text = decode(response.ids[:-1])
    return bool(text.replace("\N{REPLACEMENT CHARACTER}", "").strip())
