"""Reads safetensors files with NumPy, a piece at a time, so that a checkpoint of any size needs little memory."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from rollout_service.records import Array
from rollout_service.weights.format.layout import WORD_BYTES, Checksum, not_finite
from rollout_service.wire import dtype_named

UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError)
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_PIECE_BYTES = 2**21  # it stays in the CPU's cache for all passes over it
THREADS = 8
_MAGNITUDE = 0x7FFF  # of a bfloat16's bits
_INFINITY = 0x7F80


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """A tensor's position in a safetensors file. `dtype` is as that format names it, such as `BF16`."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def read(self) -> Array:
        """Reads a whole float tensor into memory."""
        values = np.fromfile(self.file, np.uint8, count=self.end - self.start, offset=self.start)
        return values.view(dtype_named(FLOATS[self.dtype])).reshape(self.shape)

    def pieces(self) -> Iterator[Array]:
        """Yields the tensor's bytes, a few megabytes at a time."""
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.start)
            for start in range(self.start, self.end, _PIECE_BYTES):
                yield np.frombuffer(file.read(min(_PIECE_BYTES, self.end - start)), np.uint8)


def tensors_in(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Lists the tensors in these files by name, without reading their values. Raises one of `UNREADABLE`."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        # The library checks the file, but would read each tensor whole and hold the GIL meanwhile.
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = (file.tell() + offset for offset in entry["data_offsets"])
                shape = tuple(entry["shape"])
                if name in tensors:
                    raise ValueError(f"{name} is in both {tensors[name].file.name} and {path.name}")
                tensors[name] = StoredTensor(file=path, dtype=entry["dtype"], shape=shape, start=start, end=end)
    return tensors


def checksums_of(tensors: dict[str, StoredTensor], where: str) -> dict[str, Checksum]:
    """Returns each tensor's checksum, and raises `WeightsRefused` for a value that is not finite."""
    with ThreadPoolExecutor(THREADS) as threads:
        return dict(zip(tensors, threads.map(lambda name: _checksum(name, tensors[name], where), tensors), strict=True))


def sum_of_halves(tensor: StoredTensor, *, through_float16: bool = False) -> int:
    """Sums the bits of a float tensor's values as bfloat16. No fusing, transposing or sharding changes the total."""
    total = 0
    for piece in tensor.pieces():
        if through_float16:
            narrowed = piece.view(dtype_named(FLOATS[tensor.dtype])).astype(np.float16)
            bits = _bfloat16_bits(narrowed.view(np.uint8), "F16")
        else:
            bits = _bfloat16_bits(piece, tensor.dtype)
        total += int(bits.view(np.int16).sum(dtype=np.int64))
    return total


def _checksum(name: str, tensor: StoredTensor, where: str) -> Checksum:
    if tensor.dtype not in FLOATS:
        total = sum(map(_sum_of_words, tensor.pieces()))
        return Checksum(total, total)
    rounded = 0
    exact = 0
    for piece in tensor.pieces():
        bits = _bfloat16_bits(piece, tensor.dtype)
        # A lone number may be a bound that is meant to be infinite.
        if (bits & _MAGNITUDE).max() >= _INFINITY and math.prod(tensor.shape) > 1:
            raise not_finite(name, where)
        rounded += _sum_of_words(bits.view(np.uint8))
        if tensor.dtype == "F32":
            exact += _sum_of_words(piece)
    return Checksum(rounded, exact if tensor.dtype == "F32" else None)


def _bfloat16_bits(piece: Array, dtype: str) -> Array:
    """Returns the bits of float values after rounding to bfloat16, with ties to even."""
    # Importing ml_dtypes for this would hold up the assembler for seconds.
    if dtype == "BF16":
        return piece.view(np.uint16)
    values = piece.view(dtype_named(FLOATS[dtype])).astype(np.float32, copy=False)
    bits = values.view(np.uint32) >> 16
    bits &= 1
    bits += 0x7FFF
    bits += values.view(np.uint32)
    bits >>= 16
    bits[np.isnan(values)] = _MAGNITUDE  # whose rounding may have carried into the sign
    return bits.astype(np.uint16)


def _sum_of_words(data: Array) -> int:
    if len(data) % WORD_BYTES:
        data = np.pad(data, (0, -len(data) % WORD_BYTES))
    return int(data.view(np.uint64).sum())
