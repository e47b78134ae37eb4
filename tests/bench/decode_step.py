"""A decode step of a random 8B model on a real GPU, beside the simulated fleet's estimate: part of make bench-gpu

It runs the step's matrix products and attention in one CUDA graph, as an engine does, and none of an engine's own work.
"""

import torch
from torch.nn import functional
from triton.testing import do_bench

from tests.support.workloads import roofline

LAYERS, HIDDEN, MLP, VOCABULARY, HEADS, KV_HEADS, HEAD = 36, 4096, 12288, 151_936, 32, 8, 128  # as Qwen3-8B
LOADS = [(1, 1024), (16, 16_384), (64, 4096), (256, 1024)]  # sequences, and the tokens of each


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(0.02)


def normed(hidden):
    return functional.rms_norm(hidden, (HIDDEN,))


def step(hidden, layers, caches, head):
    for (qkv, out, gate_up, down), (keys, values) in zip(layers, caches, strict=True):
        # The heads that share their keys are read as one head's queries.
        queries = functional.linear(normed(hidden), qkv)[:, :HIDDEN].view(-1, KV_HEADS, HEADS // KV_HEADS, HEAD)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        hidden = hidden + functional.linear(attended.reshape(-1, HIDDEN), out)
        gate, up = functional.linear(normed(hidden), gate_up).chunk(2, -1)
        hidden = hidden + functional.linear(functional.silu(gate) * up, down)
    return functional.linear(normed(hidden), head).float().log_softmax(-1)


def milliseconds(layers, head, sequences, tokens):
    inputs = random(sequences, HIDDEN), layers, [random(2, sequences, KV_HEADS, tokens, HEAD) for _ in layers], head
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(*inputs)
    return do_bench(graph.replay, rep=500, return_mode="median")


if __name__ == "__main__":
    shapes = [((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    layers = [[random(*shape) for shape in shapes] for _ in range(LAYERS)]
    head = random(VOCABULARY, HIDDEN)
    fleet = roofline(speedup=1, scale=1)
    print(torch.cuda.get_device_name())
    for sequences, tokens in LOADS:
        estimate = fleet.step + sequences * (fleet.per_sequence + tokens * fleet.per_cached_token)
        measured = milliseconds(layers, head, sequences, tokens)
        print(f"{sequences} sequences of {tokens} tokens: {measured:.1f} ms, estimated {1000 * estimate:.1f} ms")
