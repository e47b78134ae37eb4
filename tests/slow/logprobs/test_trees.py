"""Random trees, limits and ranks; each kernel against a square mask; and memory."""

import gc
import itertools
import math
import random

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollout_service import token_logprobs
from rollout_service.logprobs import head, kernels
from rollout_service.logprobs.tree import TokenTree
from tests.support.architectures import model_of
from tests.support.masked_attention import attention_errors, masked_attention
from tests.support.trees import batch_of, client_of, one_by_one, random_groups, relative_error, sequence_of, through


@pytest.mark.parametrize("seed", range(40))
def test_all_ranks_together_get_the_gradient_of_the_sequences_one_by_one(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(kernels, "TILE_TOKENS", chance.choice([1, 4, 16, 64, 512]))
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", chance.choice([3, 1024]))
    model = model_of(chance.choice(["llama", "mistral", "gpt_oss", "qwen3_moe"]), tmp_path)
    world_size = chance.randint(1, 4)
    temperature = chance.choice([1.0, 0.6])
    client = client_of(random_groups(chance, 4, world_size * chance.randint(1, 2)), tmp_path, temperature=temperature)
    share = {"world_size": world_size, "keep_groups": chance.random() < 0.5}
    max_tokens = chance.choice([1, 20, 50, 10_000])
    shards = (client.batch(0, rank=rank, **share) for rank in range(world_size))
    gradients = through(
        model, [each for shard in shards for each in shard.micro_batches(max_tokens, share_prefixes=True)]
    )
    assert relative_error(gradients, one_by_one(model, client.batch(0), temperature)) < 1e-4


def flash_by_its_documentation(query, key, value, of_queries, of_keys, scale, window_size_left):
    """Each sequence's mask is aligned at its last query and key. The log-sum-exp is `[heads, queries]`."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for queries, keys in zip(*(itertools.pairwise(each.tolist()) for each in (of_queries, of_keys)), strict=True):
        behind = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        reach = math.inf if window_size_left is None else window_size_left
        visible[slice(*queries), slice(*keys)] = (behind >= 0) & (behind <= reach)
    return masked_attention(query, key, value, visible, scale)


@pytest.fixture
def flash_on_the_cpu():
    """Stands in for the two CUDA operators, so that torch checks our calls against their real schemas."""

    def forward(q, k, v, of_q, of_k, most_q, most_k, dropout, causal, _, *, scale, window_size_left=None, **__):
        assert (most_q, most_k, dropout, causal) == (max(of_q.diff().max(), 2), of_k.diff().max(), 0, True)
        assert of_q.dtype == of_k.dtype == torch.int32
        output, scores = flash_by_its_documentation(q, k, v, of_q, of_k, scale, window_size_left)
        return output, scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))

    def backward(gradient, q, k, v, output, lse, of_q, of_k, *_, scale, window_size_left=None, **__):
        _, scores = flash_by_its_documentation(q, k, v, of_q, of_k, scale, window_size_left)
        weights = (scores - lse[..., None]).exp()
        each = q.shape[1] // k.shape[1]
        of_weights = torch.einsum("qhd,khd->hqk", gradient, v.repeat_interleave(each, 1))
        of_scores = scale * weights * (of_weights - (gradient * output).sum(-1).T[..., None])
        of_keys = [torch.einsum("hqk,qhd->khd", *pair) for pair in ((of_scores, q), (weights, gradient))]
        of_query = torch.einsum("hqk,khd->qhd", of_scores, k.repeat_interleave(each, 1))
        return of_query, *(part.unflatten(1, (-1, each)).sum(2) for part in of_keys)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("kernel", [kernels.CpuKernel, kernels.PlainKernel, kernels.FlashKernel])
@pytest.mark.parametrize("seed", range(25))
def test_each_kernel_equals_attention_under_a_square_mask(kernel, seed, monkeypatch, flash_on_the_cpu):
    chance = random.Random(seed)
    monkeypatch.setattr(kernels, "_kernel_for", lambda *_: kernel)
    monkeypatch.setattr(kernels, "TILE_TOKENS", chance.choice([1, 8, 32, 512]))
    softcap = chance.choice([None, 1.5]) if kernel is kernels.PlainKernel else None
    assert max(attention_errors(chance, longest=12, softcap=softcap)) < 1e-5


def test_the_flash_kernel_copies_keys_in_proportion_to_the_row():
    depths = torch.cat([torch.arange(1000), torch.tensor([1000] * 200)])  # 200 branches of one token
    scoring = kernels.Scoring(scale=1.0, window=None, softcap=None)
    blocks = list(kernels.FlashKernel(TokenTree(depths), scoring, torch.empty(0)).blocks())
    assert max(block.pattern[1][-1] for block in blocks) <= 3 * len(depths)


class Memory(TorchDispatchMode):
    """The most bytes that tensors which were made in this context have held at once."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = {}

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            self._live[StorageWeakRef(storage)] = storage.nbytes()
        self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def peak_of(model, prompt, responses):
    group = [
        [sequence_of([5] * prompt, [6 + index % 50, 6 + index // 50] + [7] * each)]
        for index, each in enumerate(responses)
    ]
    [tensors] = batch_of([group]).micro_batches(10**6, share_prefixes=True)
    with Memory() as memory:
        token_logprobs(model, tensors).sum().backward()
    return memory.peak


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    ("small", "large"),
    [((1, [1000]), (1, [10_000])), ((1000, [48] * 4), (10_000, [48] * 40))],
    ids=["one long sequence", "more branches of a longer prefix"],
)
def test_memory_is_linear_in_the_unique_tokens(kind, small, large, tmp_path):
    model = model_of(kind, tmp_path)
    assert peak_of(model, *large) <= 12 * peak_of(model, *small)


def test_nothing_of_a_call_waits_for_the_garbage_collector(tmp_path):
    model = model_of("mistral", tmp_path)
    tensors = batch_of(random_groups(random.Random(0), 2, 3)).to_torch()
    token_logprobs(model, tensors).sum().backward()
    gc.collect()
    gc.disable()
    try:
        token_logprobs(model, tensors).sum().backward()
        assert not [each for each in gc.get_objects() if type(each) in (kernels.CpuKernel, head.ScoringHead)]
    finally:
        gc.enable()


def test_the_logits_are_never_all_held(tmp_path):
    tokens, vocabulary = 16_000, 4096
    model = model_of("llama", tmp_path, vocab_size=vocabulary, num_hidden_layers=1)
    assert peak_of(model, 1, [tokens]) < 4 * tokens * vocabulary / 2
