"""Peak memory of one forward and backward pass with shared prefixes, at some tokens and at ten times as many."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from tests.bench.trainer import SHAPE, harness, reasoning, shared_step, text
from tests.support.trees import batch_of, sequence_of

LAYERS = 4
BATCHES = {
    "a harness's group, longer": harness,
    "more branches of a longer prefix": lambda scale: [
        [[sequence_of(prompt, text(40))] for prompt in [text(1500 * scale)] * (8 * scale)]
    ],
    "more reasoning": lambda scale: [group for _ in range(scale) for group in reasoning(0.25)],
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, scale):
    """Returns the unique tokens, and the resident megabytes beyond the weights and their gradients."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": LAYERS}))
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    batch = batch_of(BATCHES[name](scale))
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    [tokens] = shared_step(model, batch, 10**6)
    return tokens, megabytes("VmHWM") - before


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in BATCHES:
            (few, little), (many, much) = fresh.map(measure, [name] * 2, [1, 10])
            print(
                f"{name}: {little:.0f} MB for {few} tokens, {much:.0f} MB for {many}, {much / little:.1f} times as much"
            )
