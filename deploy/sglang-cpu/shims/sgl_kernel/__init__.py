"""The one operator of SGLang's kernel package that seeded sampling needs on a CPU: 32-bit MurmurHash3."""

import numpy as np
import torch


def _rotate(value: np.ndarray, bits: int) -> np.ndarray:
    return (value << bits) | (value >> (32 - bits))


def _absorb(state: np.ndarray, block: np.ndarray) -> np.ndarray:
    scrambled = _rotate(block.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
    return _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64


def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """One hash for each row and column, over the seed's two halves, the row's position and the column."""
    wide = seeds.numpy().astype(np.uint64)
    rows = np.zeros(len(wide), np.uint32)
    for block in (wide & 0xFFFFFFFF, wide >> 32, positions.numpy()):
        rows = _absorb(rows, block)
    state = _absorb(rows.reshape(-1, 1), columns.numpy().reshape(1, -1)) ^ 16  # the key's length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return torch.from_numpy(state)


torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", _hash, mutates_args=())
