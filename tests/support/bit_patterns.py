"""An engine whose samples are every dtype, full of the values that casts destroy."""

import os

import ml_dtypes
import numpy as np

PLAIN = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", ">f4", "g"]
DTYPES = [
    *map(np.dtype, PLAIN),
    *(np.dtype(getattr(ml_dtypes, n)) for n in ("bfloat16", "float8_e4m3fn", "float8_e5m2")),
]


def tensors_of(seed):
    draw, tensors = np.random.default_rng(seed), {}
    for index, dtype in enumerate(DTYPES):
        size, shape = dtype.itemsize, tuple(draw.integers(0, 5, draw.integers(0, 4)))
        highest = 2 if dtype.kind == "b" else 256
        noise = draw.integers(0, highest, int(np.prod(shape)) * size, np.uint8).view(dtype).reshape(shape)
        tensors[f"noise{index}"] = noise.T  # not contiguous
        if dtype.kind != "b":
            # As floats: -0.0, the smallest subnormal, and a NaN with every payload bit set.
            edges = [(1 << 8 * size - 1).to_bytes(size, "little"), (1).to_bytes(size, "little"), b"\xff" * size]
            tensors[f"edges{index}"] = np.frombuffer(b"".join(edges), dtype)
    return tensors


def bits_of(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


class BitPatterns:
    def __init__(self, model, megabytes=0):
        self.megabytes = megabytes

    def load(self, path):
        os.listdir(path)

    def generate(self, seed):
        ballast = {"ballast": np.full(self.megabytes * 10**6, seed % 256, np.uint8)} if self.megabytes else {}
        return {"logprobs": np.array([-0.0, -1e-45, -seed], np.float32), **tensors_of(seed), **ballast}


def parity(tensors):
    return float(sum(tensors[f"noise{index}"].size for index in range(len(DTYPES))) % 2)
