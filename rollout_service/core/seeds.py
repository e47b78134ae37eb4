"""Every random choice of a run, derived from its seed by arithmetic that no library upgrade can change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_MASK = 2**31 - 1


def derive(*parts: object) -> int:
    """Returns a 64-bit seed for the purpose that the parts name. It depends on their `repr`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def sample_seed(base: int, number: int) -> int:
    """Returns a sample's seed, of 31 bits so that every engine takes it. No two of 2**31 in a row are equal."""
    # Modulo a power of two, a product with an odd number can be undone, and so can an xor with a shift.
    value = (base + number) * 0x2C1B3C6D & _MASK
    value = (value ^ value >> 15) * 0x297A2D39 & _MASK
    return value ^ value >> 14


def permutation(size: int, seed: int) -> NDArray[np.intp]:
    """Returns the numbers below `size` in a random order: sorted by their SplitMix64 hashes."""
    keys = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ keys >> np.uint64(31))
