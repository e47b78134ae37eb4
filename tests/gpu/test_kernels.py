"""Attention over a tree on CUDA: FlashAttention in 16 bits, and plain products in float32."""

import random

import pytest
import torch

from rollout_service.logprobs import kernels
from tests.support.masked_attention import attention_errors


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float32, 1e-4)])
@pytest.mark.parametrize("seed", range(20))
def test_attention_equals_that_under_a_square_mask(seed, dtype, tolerance):
    assert max(attention_errors(random.Random(seed), longest=300, device="cuda", dtype=dtype)) < tolerance


def test_16_bits_take_the_flash_kernel():
    query = torch.empty(1, 1, 128, device="cuda", dtype=torch.bfloat16)
    assert kernels._kernel_for(query, kernels.Scoring(scale=1.0, window=None, softcap=None)) is kernels.FlashKernel
