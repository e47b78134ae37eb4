"""Attention under a square mask, by the book, and how far our kernels are from it on a random tree."""

import torch

from rollout_service.logprobs.kernels import Scoring, TreeAttention
from tests.support.trees import batch_of, random_groups


def masked_attention(query, key, value, visible, scale, softcap=None, sinks=None):
    """Returns the output and the scores."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
    further = [] if sinks is None else [sinks[:, None, None].expand(-1, len(query), 1)]
    weights = torch.cat([scores, *further], -1).softmax(-1)[..., : len(key)]
    return torch.einsum("hqk,khd->qhd", weights, value), scores


def attention_errors(chance, *, longest, size=32, softcap=None, device="cpu", dtype=torch.float32):
    """The relative errors of the output and of each gradient."""
    batch = batch_of(random_groups(chance, 2, 4, longest=longest))
    [tensors] = batch.micro_batches(10**6, share_prefixes=True, device=device)
    depths = tensors["position_ids"][0]
    window = chance.choice([None, None, 1, 5, longest])
    visible = torch.zeros(len(depths), len(depths), dtype=torch.bool, device=device)
    for path in tensors["token_index"][0].split(tensors["cu_seqlens"].diff().tolist()):
        behind = depths[path, None] - depths[path]
        visible[path[:, None], path] = (behind >= 0) & (behind < (window or len(path)))
    torch.manual_seed(chance.getrandbits(32))
    key_heads, value_size = chance.choice([1, 2, 4]), chance.choice([size // 2, size])
    shapes = [(len(depths), 4, size), (len(depths), key_heads, size), (len(depths), key_heads, value_size)]
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes + [(4,)] * chance.randint(0, 1)]
    gradient = torch.randn(len(depths), 4, value_size, device=device, dtype=dtype)

    def results(function, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*leaves[:3], leaves[3] if leaves[3:] else None)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient.to(dtype))]

    scoring = Scoring(scale=2 / size**0.5, window=window, softcap=softcap)
    ours = results(lambda q, k, v, sinks: TreeAttention(depths)(q, k, v, scoring, sinks), dtype)
    theirs = results(lambda *qkv: masked_attention(*qkv[:3], visible, scoring.scale, softcap, qkv[3])[0], torch.float64)
    # With a window of 1, the queries and the keys have no gradient at all.
    return [float((a - b).norm() / max(b.norm(), b.numel() ** 0.5)) for a, b in zip(ours, theirs, strict=True)]
