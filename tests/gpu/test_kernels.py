"""Attention over a tree on CUDA: FlashAttention in 16 bits, and plain products in float32."""

import random

import pytest
import torch

from rollout_service.logprobs import kernels
from tests.support.masked_attention import attention_errors


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005), (torch.float32, 1e-4)]
)
@pytest.mark.parametrize("size", [64, 128, 192, 256])
@pytest.mark.parametrize("longest", [2, 300])
@pytest.mark.parametrize("seed", range(8))
def test_attention_equals_that_under_a_square_mask(seed, longest, size, dtype, tolerance):
    errors = attention_errors(random.Random(seed), longest=longest, size=size, device="cuda", dtype=dtype)
    assert max(errors) < tolerance


def test_16_bits_take_the_flash_kernel():
    query = torch.empty(1, 1, 128, device="cuda", dtype=torch.bfloat16)
    assert kernels._kernel_for(query, kernels.Scoring(scale=1.0, window=None, softcap=None)) is kernels.FlashKernel
