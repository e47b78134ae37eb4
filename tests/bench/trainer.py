"""A training step with shared prefixes, against plain packing: python -m tests.bench.trainer [KIND ...]

The model has SmolLM2-135M's shape and random weights. The batches are about an eighth as long as real ones, so that
attention takes about the share of the work that it takes in a model of 8 billion parameters.
"""

import argparse
import itertools
import statistics
import time

import numpy as np
import torch
import transformers

from rollout_service import token_logprobs
from rollout_service.prefixes import prefix_tree
from tests.support.trees import batch_of, relative_error, sequence_of, sequences_of, taken_gradients

SHAPE = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
chance = np.random.default_rng(0)


def text(tokens):
    return chance.integers(SHAPE["vocab_size"], size=max(round(tokens), 1))


def about(tokens):
    return text(tokens * chance.uniform(0.7, 1.3))


def episode(prompt, turns, made, observed):
    parts = [about(tokens) for _ in range(turns) for tokens in (made, observed)][:-1]
    mask = np.concatenate([np.full(len(part), index % 2 == 0) for index, part in enumerate(parts)])
    return [sequence_of(prompt, np.concatenate(parts), loss_mask=mask)]


def harness(scale):
    """A group of 8 episodes of six turns. As with Claude Code, 82% of the tokens are repeated and 4% are trained."""
    prompt = text(1580 * scale)
    return [[episode(prompt, 6, 12.5 * scale, 7 * scale) for _ in range(8)]]


def rewriting(scale):
    """An episode of 20 turns, whose history keeps each turn's answer and drops its reasoning."""
    history = text(300 * scale)
    sequences = []
    for _ in range(20):
        answer = about(20 * scale)
        sequences.append(sequence_of(history, np.concatenate([about(60 * scale), answer])))
        history = np.concatenate([history, answer, about(40 * scale)])
    return [[sequences]]


def long_agents(scale):
    """A group of 4 long episodes, which have only their task in common."""
    prompt = text(200 * scale)
    return [[episode(prompt, 20, 35 * scale, 55 * scale) for _ in range(4)]]


def reasoning(scale):
    """A group of 8 long responses to a short prompt."""
    prompt = text(12 * scale)
    return [[[sequence_of(prompt, about(1000 * scale))] for _ in range(8)]]


KINDS = {each.__name__: each for each in (harness, rewriting, long_agents, reasoning)}


def by_sequence(_module, query, key, value, _mask, *, scaling, bounds, **_):
    """What FlashAttention does for a packed row. transformers' own SDPA would work on the square of the whole row."""
    lengths = np.diff(bounds).tolist()
    parts = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*part, is_causal=True, scale=scaling, enable_gqa=True) for part in parts]
    return torch.cat([each.transpose(1, 2) for each in outputs], 1), None


def plain_step(model, batch, max_tokens):
    """Plain packing at its best: no masks, and logits only for trained tokens, which are kept and not made again."""
    for tensors in batch.micro_batches(max_tokens):
        ids, scored = tensors["input_ids"], tensors["loss_mask"][0].nonzero()[:, 0]
        inputs = {"position_ids": tensors["position_ids"], "bounds": tensors["cu_seqlens"].numpy()}
        logits = model(ids, **inputs, logits_to_keep=scored - 1, use_cache=False).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, ids[0, scored], reduction="none")
        (losses @ tensors["advantages"][0, scored] / batch.loss_tokens).backward()
        yield ids.numel()


def shared_step(model, batch, max_tokens):
    for tensors in batch.micro_batches(max_tokens, share_prefixes=True):
        (-(token_logprobs(model, tensors) * tensors["advantages"]).sum() / batch.loss_tokens).backward()
        yield tensors["input_ids"].numel()


def operations(config, trained, lengths, shared=()):
    """A step's multiply-adds, without those that are made again. No kernel can gain more than their ratio."""
    size, layers = config.hidden_size, config.num_hidden_layers
    weights = size * (2 * size + 2 * config.num_key_value_heads * config.head_dim + 3 * config.intermediate_size)
    tokens, squares = (np.power(lengths, power).sum() - np.power(shared, power).sum() for power in (1, 2))
    return layers * (3 * weights * tokens + 3.5 * size * squares) + 3 * size * config.vocab_size * trained


def compare(model, batch, options):
    """Returns each step's tokens and median seconds, and the error of the shared step's gradient."""
    steps = [plain_step, shared_step]
    seconds, tokens, gradients = {step: [] for step in steps}, {}, {}
    for step in itertools.chain.from_iterable(steps[:: (-1) ** turn] for turn in range(options.repeats)):
        began = time.perf_counter()
        tokens[step] = sum(step(model, batch, options.max_tokens))
        seconds[step].append(time.perf_counter() - began)
        gradients[step] = taken_gradients(model)
    error = relative_error(gradients[shared_step], gradients[plain_step])
    return [tokens[step] for step in steps], [statistics.median(seconds[step]) for step in steps], error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="of all lengths")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=SHAPE["num_hidden_layers"])
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    transformers.AttentionInterface.register("by_sequence", by_sequence)
    config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": options.layers})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="by_sequence")
    batches = {kind: batch_of(make(options.scale)) for kind, make in KINDS.items()}
    compare(model, batch_of(harness(0.05)), options)  # to warm up
    print(f"{model.num_parameters() / 1e6:.0f}M parameters in float32, {torch.get_num_threads()} threads")
    print("batch        tokens  read  ratio  packed s  shared s  speed-up  of the ratio  of operations  gradient error")
    for kind in options.kinds or KINDS:
        (total, read), (plain, shared), error = compare(model, batches[kind], options)
        tree = prefix_tree(sequences_of(batches[kind]), None)
        work = [operations(config, batches[kind].loss_tokens, tree.lengths, each) for each in ([], tree.shared)]
        print(
            f"{kind:12}{total:7}{read:6}{total / read:7.2f}{plain:10.1f}{shared:10.1f}{plain / shared:10.2f}"
            f"{plain / shared / (total / read):14.2f}{work[0] / work[1]:15.2f}{error:16.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
