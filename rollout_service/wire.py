"""The one encoding for network and disk: MessagePack, with arrays as an extension type. Nothing is pickled.

Only this module knows how a stored sample is laid out. docs/reference/http.md promises it to other clients.
"""

import decimal
import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from rollout_service.images.vision import Vision
from rollout_service.records import (
    RENORMALIZED,
    Array,
    Columns,
    FinishReason,
    Floats,
    Group,
    Ids,
    Message,
    Sample,
    Tensors,
    TokenSequence,
)

T = TypeVar("T")
_ARRAY = 1  # the extension type
_NUMERIC = "biufc"  # NumPy's kinds. An array of objects could only be pickled


class StoredGroup(Struct):
    """A group whose samples stay as the worker encoded them, until a trainer or a filter opens it."""

    group_id: int
    prompt_id: str
    source: str
    epoch: int
    row: bytes  # JSON of a `Row`
    samples: list[Raw]
    advantages: list[float]
    rejected_for: str | None = None
    prompt_ids: Ids | None = None  # of the samples that have none of their own
    images: dict[bytes, bytes] = {}  # by the keys that the samples have in their place
    vision: Vision | None = None

    @property
    def size(self) -> int:
        """The approximate bytes that the group takes in the journal or in a page."""
        prompt_bytes = 0 if self.prompt_ids is None else self.prompt_ids.nbytes
        return len(self.row) + prompt_bytes + sum(map(len, [*self.samples, *self.images.values()]))


class _StoredSample(Struct, kw_only=True, gc=False):
    """A `Sample` in the journal and in a page, where its last sequence's fields stand among its own."""

    group_id: int
    prompt_ids: Ids
    response_ids: Ids
    logprobs: Floats
    versions: Ids
    loss_mask: Array
    text: str
    finish_reason: FinishReason
    seed: int
    reward: float
    scores: dict[str, float]
    advantage: float = 0.0
    renormalized_logprobs: Floats | None = None
    tensors: Tensors = {}
    # Journals of format 1 lack the rest.
    messages: list[Message] = []
    notes: dict[str, str] = {}
    per_token: Columns = {}  # less `renormalized_logprobs`
    earlier_sequences: list[TokenSequence] = []
    routed_experts: Array | None = None
    images: list[bytes] = []
    turn_spans: list[tuple[int, int, int]] = []
    turn_rewards: list[float] = []
    turn_advantages: list[float] = []


class _Outline(Struct):
    """The keys of a stored sample's or sequence's images. Other fields are skipped unread."""

    images: list[bytes] = []
    earlier_sequences: list["_Outline"] = []


class TeacherScores(Struct):
    """A teacher's log-probs for one sample, and their mean gap to the policy's."""

    logprobs: list[Floats]  # for each of its sequences; 0 where the policy did not make the token
    kl: float  # the mean of the policy's log-probs minus these


class Row(Struct):
    """One entry of a prompt set: the prompt, its answer, and the other fields as metadata."""

    prompt: str | list[dict[str, Any]]
    answer: Any
    metadata: dict[str, Any]


class AnswerType(enum.IntEnum):
    """The numeric type that a row's answer had in its file. The row holds text, and some rewards need the number."""

    UNCHANGED = 0
    INT = 1
    FLOAT = 2
    DECIMAL = 3

    def restore(self, answer: Any) -> Any:
        """Converts a row's answer back to the type that it had in its file."""
        return answer if self is AnswerType.UNCHANGED else NUMBER_TYPES[self](answer)


NUMBER_TYPES: dict[AnswerType, type] = {
    AnswerType.INT: int,
    AnswerType.FLOAT: float,
    AnswerType.DECIMAL: decimal.Decimal,
}


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns a dtype's name on the wire: NumPy's code, or the name of a type that NumPy lacks, such as bfloat16."""
    if dtype.type.__module__.startswith("ml_dtypes"):
        return dtype.name
    if dtype.kind not in _NUMERIC:
        raise TypeError(f"an array must hold numbers, not {dtype}")
    return dtype.str


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Returns the dtype that has this name on the wire."""
    if name[0].isalpha():
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    if np.dtype(name).kind not in _NUMERIC:
        raise msgspec.DecodeError(f"an array must hold numbers, not {name}")
    return np.dtype(name)


def dtype_of_torch(name: str) -> np.dtype[Any]:
    """Returns the NumPy dtype for the name of one of torch's, such as `bfloat16`."""
    return np.dtype(name) if hasattr(np, name) or name == "bool" else dtype_named(name)


def _pack_array(value: object) -> msgspec.msgpack.Ext:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot encode a {type(value).__name__}")
    return msgspec.msgpack.Ext(_ARRAY, _encode_plain((dtype_name(value.dtype), value.shape, value.tobytes())))


def _unpack_array(fields_of: Callable[[memoryview], Any], code: int, data: memoryview) -> Array:
    if code != _ARRAY:
        raise msgspec.DecodeError(f"unknown extension type {code}")
    dtype, shape, buffer = fields_of(data)
    return np.ndarray(shape, dtype_named(dtype), buffer)


_copied_array = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], bytearray]).decode  # so that it is writable
_viewed_array = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], memoryview]).decode
_decode_outline = msgspec.msgpack.Decoder(_Outline).decode
_encode_plain = msgspec.msgpack.Encoder().encode
encode = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


@functools.cache
def _decoder(kind: Any, copy: bool = True) -> msgspec.msgpack.Decoder[Any]:
    unpack = functools.partial(_unpack_array, _copied_array if copy else _viewed_array)
    return msgspec.msgpack.Decoder(kind, ext_hook=unpack, dec_hook=lambda _, array: array)


def decode(data: bytes | memoryview | Raw, kind: type[T]) -> T:
    """Decodes a value of this type, or raises `msgspec.DecodeError`. A `Raw` in the value points into `data`."""
    value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return value


def decode_row(data: bytes) -> Row:
    return msgspec.json.decode(data, type=Row)


def encode_sample(sample: Sample) -> Raw:
    """Encodes a sample as the journal and the pages have it."""
    fields = asdict(sample)
    *earlier, last = fields.pop("sequences")
    stored = _StoredSample(**fields, **asdict(last), earlier_sequences=earlier)
    stored.per_token = dict(last.per_token)
    stored.renormalized_logprobs = stored.per_token.pop(RENORMALIZED, None)
    return Raw(encode(stored))


def decode_sample(encoded: Raw, *, copy: bool = True) -> Sample:
    """Decodes a stored sample. With `copy=False`, its arrays are read-only views of `encoded`."""
    stored = _decoder(_StoredSample, copy).decode(encoded)
    if stored.renormalized_logprobs is not None:
        stored.per_token[RENORMALIZED] = stored.renormalized_logprobs
    # The fields are named one by one, since passing them through a dict takes as long as the decoding.
    last = TokenSequence(
        prompt_ids=stored.prompt_ids,
        response_ids=stored.response_ids,
        logprobs=stored.logprobs,
        versions=stored.versions,
        loss_mask=stored.loss_mask,
        per_token=stored.per_token,
        routed_experts=stored.routed_experts,
        images=stored.images,
    )
    return Sample(
        group_id=stored.group_id,
        sequences=[*stored.earlier_sequences, last],
        text=stored.text,
        finish_reason=stored.finish_reason,
        seed=stored.seed,
        reward=stored.reward,
        scores=stored.scores,
        advantage=stored.advantage,
        tensors=stored.tensors,
        messages=stored.messages,
        notes=stored.notes,
        turn_spans=stored.turn_spans,
        turn_rewards=stored.turn_rewards,
        turn_advantages=stored.turn_advantages,
    )


def image_keys(sample: Raw) -> list[list[bytes]]:
    """Returns the keys of the images in each of a stored sample's sequences."""
    last = _decode_outline(sample)
    return [sequence.images for sequence in (*last.earlier_sequences, last)]


def images_for(samples: list[Raw], images: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns those of a group's images that these stored samples refer to, by key."""
    if not images:
        return {}
    return {key: images[key] for sample in samples for keys in image_keys(sample) for key in keys}


def with_prompts_in_samples(stored: StoredGroup) -> StoredGroup:
    """Copies a group's prompt and images into each sample, for a client that did not ask for `compact` pages."""
    if stored.prompt_ids is None and not stored.images:
        return stored
    return replace(stored, samples=list(map(encode_sample, samples_of(stored))), prompt_ids=None, images={})


def samples_of(stored: StoredGroup, *, copy: bool = True) -> list[Sample]:
    """Decodes a group's samples, with its prompt and images in each. `copy` is as in `decode_sample`."""
    samples = [decode_sample(encoded, copy=copy) for encoded in stored.samples]
    for sample in samples:
        last = sample.sequences[-1]
        if stored.prompt_ids is not None and not len(last.prompt_ids):
            last.prompt_ids = stored.prompt_ids.copy() if copy else stored.prompt_ids
        if stored.images:
            for sequence in sample.sequences:
                sequence.images = [stored.images[key] for key in sequence.images]
    return samples


def open_group(stored: StoredGroup, row: Row | None = None) -> Group:
    """Decodes a stored group into the `Group` that users see. `row` stands in for a row that was left out."""
    samples = samples_of(stored)
    for sample, advantage in zip(samples, stored.advantages, strict=True):
        sample.advantage = advantage
    row = row or decode_row(stored.row)
    return Group(
        group_id=stored.group_id,
        prompt_id=stored.prompt_id,
        source=stored.source,
        epoch=stored.epoch,
        prompt=row.prompt,
        answer=row.answer,
        metadata=row.metadata,
        samples=samples,
        rejected_for=stored.rejected_for,
        _vision=stored.vision,
    )
