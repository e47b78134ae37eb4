"""The one encoding for network and disk: MessagePack, with arrays as an extension type. Nothing is pickled."""

import decimal
import enum
import functools
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from rollout_service.images.vision import Vision
from rollout_service.records import Floats, Group, Ids, Sample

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
        """About its bytes in the journal, or in a page."""
        prompt_bytes = 0 if self.prompt_ids is None else self.prompt_ids.nbytes
        return len(self.row) + prompt_bytes + sum(map(len, [*self.samples, *self.images.values()]))


class _ImageKeys(Struct):
    """A stored sample or sequence. The other fields are skipped unread."""

    images: list[bytes] = []
    earlier_sequences: list["_ImageKeys"] = []


class TeacherScores(Struct):
    """What a teacher adds to one sample."""

    logprobs: list[Floats]  # for each of its sequences; 0 where the policy did not make the token
    kl: float  # the mean of the policy's log-probs minus these


class Row(Struct):
    """One prompt, as its file gave it."""

    prompt: str | list[dict[str, Any]]
    answer: Any
    metadata: dict[str, Any]


class AnswerType(enum.IntEnum):
    """A row has a numeric answer as text. This travels beside it, for those that need the number."""

    UNCHANGED = 0
    INT = 1
    FLOAT = 2
    DECIMAL = 3

    def restore(self, answer: Any) -> Any:
        """The answer as its file has it."""
        return answer if self is AnswerType.UNCHANGED else NUMBER_TYPES[self](answer)


NUMBER_TYPES: dict[AnswerType, type] = {
    AnswerType.INT: int,
    AnswerType.FLOAT: float,
    AnswerType.DECIMAL: decimal.Decimal,
}


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy's own code, or the name of a type that it lacks, such as bfloat16."""
    if dtype.type.__module__.startswith("ml_dtypes"):
        return dtype.name
    if dtype.kind not in _NUMERIC:
        raise TypeError(f"an array must hold numbers, not {dtype}")
    return dtype.str


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`."""
    if name[0].isalpha():
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    if np.dtype(name).kind not in _NUMERIC:
        raise msgspec.DecodeError(f"an array must hold numbers, not {name}")
    return np.dtype(name)


def dtype_of_torch(name: str) -> np.dtype[Any]:
    """For a name such as `bfloat16`, without its `torch.`."""
    return np.dtype(name) if hasattr(np, name) or name == "bool" else dtype_named(name)


def _pack_array(value: object) -> msgspec.msgpack.Ext:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot encode a {type(value).__name__}")
    return msgspec.msgpack.Ext(_ARRAY, _encode_plain((dtype_name(value.dtype), value.shape, value.tobytes())))


def _unpack_array(code: int, data: memoryview) -> object:
    if code != _ARRAY:
        raise msgspec.DecodeError(f"unknown extension type {code}")
    dtype, shape, buffer = _array_decoder.decode(data)
    return np.ndarray(shape, dtype_named(dtype), buffer)


_array_decoder = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], bytearray])  # so that the array is writable
_encode_plain = msgspec.msgpack.Encoder().encode
encode = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_array, dec_hook=lambda _, array: array)


def decode(data: bytes | memoryview | Raw, kind: type[T]) -> T:
    """Raises `msgspec.DecodeError`. A `Raw` in the value points into `data`."""
    value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return value


def decode_row(data: bytes) -> Row:
    return msgspec.json.decode(data, type=Row)


def image_keys(sample: Raw) -> list[list[bytes]]:
    """For each of a stored sample's sequences."""
    last = decode(sample, _ImageKeys)
    return [sequence.images for sequence in (*last.earlier_sequences, last)]


def images_for(samples: list[Raw], images: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Those of a group's images that these samples have."""
    if not images:
        return {}
    return {key: images[key] for sample in samples for keys in image_keys(sample) for key in keys}


def with_prompts_in_samples(stored: StoredGroup) -> StoredGroup:
    """For a client that did not ask for `compact` pages."""
    if stored.prompt_ids is None and not stored.images:
        return stored
    return replace(stored, samples=[Raw(encode(sample)) for sample in _samples_of(stored)], prompt_ids=None, images={})


def _samples_of(stored: StoredGroup) -> list[Sample]:
    samples = [decode(sample, Sample) for sample in stored.samples]
    for sample in samples:
        if stored.prompt_ids is not None and not len(sample.prompt_ids):
            sample.prompt_ids = stored.prompt_ids.copy()
        if stored.images:
            for sequence in sample.sequences:  # the last has the sample's own list
                sequence.images[:] = [stored.images[key] for key in sequence.images]
    return samples


def open_group(stored: StoredGroup, row: Row | None = None) -> Group:
    """The group as users see it. `row` stands in for a stored one that was left out."""
    samples = _samples_of(stored)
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


def encode_sample(sample: Sample) -> Raw:
    """Returns a sample as the journal and the pages have it."""
    return Raw(encode(sample))


def decode_sample(encoded: Raw) -> Sample:
    """The inverse of `encode_sample`."""
    return decode(encoded, Sample)
