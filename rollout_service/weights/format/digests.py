"""Tells one set of weights from another, at the speed of memory. It guards against mistakes, not against forgery.

A tensor's checksum is the sum of its bytes as 64-bit words. It is taken of the values rounded to bfloat16, so that a
float32 copy of a checkpoint matches it, and of the values themselves if they are float32.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from rollout_service.errors import WeightsRefused

WORD_BYTES = 8


class Checksum(NamedTuple):
    rounded: int
    exact: int | None  # None for a float that is narrower than float32


def digest_of(checksums: Mapping[str, Checksum]) -> str:
    """In the form that `core.digests` compares."""
    names = sorted(checksums)
    digest = _hashed([(name, checksums[name].rounded % 2**64) for name in names])
    exact = [checksums[name].exact for name in names]
    if None in exact:
        return digest
    return f"{digest}:{_hashed([each % 2**64 for each in exact if each is not None])}"


def not_finite(name: str, where: str) -> WeightsRefused:
    return WeightsRefused(f"{where}: {name} has a NaN or an infinity. Training has probably diverged.")


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
