"""Attention over a tree of tokens, a block at a time: by FlashAttention on CUDA, and by masked tiles elsewhere.

Tensors here are `[tokens, heads, size]`. Each query is in one block, with copies of the keys and values that it sees.
The backward pass makes those copies again, so that memory is linear in the unique tokens.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollout_service.logprobs.tree import TokenRun, TokenTree, keys_of

TILE_TOKENS = 512  # the queries of one masked tile
_FLASH_HEAD_SIZE = 256
_aten = torch.ops.aten  # only these operators give the log-sum-exp, and a backward pass that is called by hand


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How a layer turns a query and a key into a score."""

    scale: float
    window: int | None
    softcap: float | None


class QueryBlock(NamedTuple):
    """Queries, the keys that they may see, and what the kernel needs to know of which sees which."""

    queries: slice
    keys: Tensor | slice
    pattern: Any


class Kernel(Protocol):
    def blocks(self) -> Iterator[QueryBlock]:
        """Yields blocks that have each query once."""

    def forward(self, block: QueryBlock, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the block's output, and the log-sum-exp of its scores as `[queries, heads]`."""

    def backward(self, block: QueryBlock, *saved: Tensor) -> tuple[Tensor, ...]:
        """Takes the output's gradient, q, k, v, the output and the log-sum-exp. Returns the gradients of q, k and v."""


class TreeAttention:
    """Attention over one tree, for all layers of a model. Those that score alike use one kernel and its blocks."""

    def __init__(self, depths: Tensor) -> None:
        self._tree = TokenTree(depths)
        self._kernels: dict[object, Kernel] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sinks: Tensor | None) -> Tensor:
        """Returns each token's attention to itself and its ancestors. `sinks` has one further score for each head."""
        device = query.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
        size = max(query.shape[-1], value.shape[-1])  # they differ in latent attention, and fused kernels need one
        qkv = [_padded(each.to(dtype), size) for each in (query, key, value)]
        kind = _kernel_for(qkv[0], scoring)
        use = (kind, scoring, dtype, device)
        if use not in self._kernels:
            self._kernels[use] = kind(self._tree, scoring, qkv[0])
        output: Tensor = _ByBlocks.apply(self._kernels[use], sinks, *qkv)  # type: ignore[no-untyped-call]
        return output[..., : value.shape[-1]]


def _padded(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else torch.nn.functional.pad(tensor, (0, size - tensor.shape[-1]))


def _kernel_for(query: Tensor, scoring: Scoring) -> "type[FlashKernel | PlainKernel]":
    if scoring.softcap:
        return PlainKernel
    if query.is_cpu:
        return CpuKernel
    size = query.shape[-1]
    fits_flash = query.dtype in (torch.bfloat16, torch.float16) and size % 8 == 0 and size <= _FLASH_HEAD_SIZE
    is_built = query.is_cuda and not torch.version.hip and torch.backends.cuda.is_flash_attention_available()
    has_flash = is_built and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return FlashKernel if fits_flash and has_flash else PlainKernel


class _ByBlocks(torch.autograd.Function):
    """Runs a kernel on each of its blocks, and saves only the whole row's tensors for the backward pass."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, sinks: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(query.shape)
        lse = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        with torch.autocast(query.device.type, enabled=False):
            for block in kernel.blocks():
                parts = kernel.forward(block, query[block.queries], key[block.keys], value[block.keys])
                output[block.queries], lse[block.queries] = parts
        if sinks is not None:  # a sink is a key whose value is 0, so it only adds to the softmax's sum
            output *= (lse - sinks).sigmoid()[..., None]
            lse = lse.logaddexp(sinks.to(lse.dtype))
        ctx.kernel = kernel
        ctx.save_for_backward(sinks, query, key, value, output, lse)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, query, key, value, output, lse = ctx.saved_tensors
        of_query = torch.empty_like(query)
        # A shared key's gradient is a sum over many blocks, which 16 bits would round each time.
        sums = [torch.zeros(each.shape, dtype=lse.dtype, device=each.device) for each in (key, value)]
        with torch.autocast(query.device.type, enabled=False):
            for block in ctx.kernel.blocks():
                queries, keys, _ = block
                saved = (gradient[queries], query[queries], key[keys], value[keys], output[queries], lse[queries])
                of_query[queries], *parts = ctx.kernel.backward(block, *saved)
                for total, part in zip(sums, parts, strict=True):
                    if isinstance(keys, slice):
                        total[keys] += part
                    else:
                        total.index_add_(0, keys, part.to(total.dtype))
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks - lse).exp() * (gradient.to(lse.dtype) * output).sum(-1)).sum(0).to(sinks.dtype)
        return None, of_sinks, of_query, *(total.to(key.dtype) for total in sums)


class FlashKernel:
    """FlashAttention's variable-length kernel, as torch ships it. Each branch is a sequence, after its ancestors' keys.

    Its causal mask and its window are aligned at the last query and key, which is just what a branch needs.
    """

    def __init__(self, tree: TokenTree, scoring: Scoring, like: Tensor) -> None:
        left = {"window_size_left": scoring.window - 1, "window_size_right": 0} if scoring.window else {}
        self._options = {"scale": scoring.scale, **left}
        calls: list[list[TokenRun]] = [[]]
        copied = 0
        for run in tree.runs(tree.branch_starts, scoring.window):
            copied += len(run.ancestors)
            if copied > 2 * len(tree.depths):  # so that the copies stay in proportion to the row
                calls.append([])
                copied = len(run.ancestors)
            calls[-1].append(run)
        self._blocks = [self._block(runs, like.device) for runs in calls]

    @staticmethod
    def _block(runs: list[TokenRun], device: torch.device) -> QueryBlock:
        queries = [run.stop - run.start for run in runs]
        keys = [len(run.ancestors) + run.stop - run.start for run in runs]
        bounds = [torch.from_numpy(np.cumsum([0, *each], dtype=np.int32)).to(device) for each in (queries, keys)]
        # At 1, the kernel takes a path for decoding, whose log-sum-exp is laid out otherwise.
        longest = max(*queries, 2)
        return QueryBlock(slice(runs[0].start, runs[-1].stop), keys_of(runs, device), (*bounds, longest, max(keys)))

    def blocks(self) -> Iterator[QueryBlock]:
        return iter(self._blocks)

    def forward(self, block: QueryBlock, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *self._random_state, _ = _aten._flash_attention_forward(
            *qkv, *block.pattern, dropout_p=0.0, is_causal=True, return_debug_mask=False, **self._options
        )
        return output, lse.T

    def backward(self, block: QueryBlock, *saved: Tensor) -> tuple[Tensor, ...]:
        *tensors, lse = saved
        contiguous = (each.contiguous() for each in (*tensors, lse.T))
        # Without dropout the random state is not read, so any call's will do.
        arguments = (*contiguous, *block.pattern, 0.0, True, *self._random_state)
        return tuple(_aten._flash_attention_backward(*arguments, **self._options))


class PlainKernel:
    """Attention by matrix products in float32, for any device, dtype and cap. Each tile of queries has its own mask."""

    def __init__(self, tree: TokenTree, scoring: Scoring, like: Tensor) -> None:
        self._tree = tree
        self._scoring = scoring
        self._runs = list(tree.runs(_tile_starts(tree), scoring.window))
        self._is_chain = [bool((np.diff(tree.depths[run.start : run.stop]) == 1).all()) for run in self._runs]
        self._keys = [keys_of([run], like.device) for run in self._runs]
        self._hidden = like.new_tensor(torch.finfo(like.dtype).min)  # what a mask adds to a score
        # The mask of any tile that is a chain is a corner of this one.
        height = max(run.stop - run.start for run in self._runs)
        before = max(len(run.ancestors) for run in self._runs)
        hidden = self._hidden.expand(height, before + height)
        self._chain_mask = hidden.triu(before + 1)
        if scoring.window:
            self._chain_mask += hidden.tril(before - scoring.window)

    def blocks(self) -> Iterator[QueryBlock]:
        for run, keys, is_chain in zip(self._runs, self._keys, self._is_chain, strict=True):
            tokens = run.stop - run.start
            if is_chain:
                mask = self._chain_mask[-tokens:, -tokens - len(run.ancestors) :]
            else:  # it is made anew each time, since all tiles' masks together would be square
                hidden = torch.from_numpy(self._tree.hidden_from(run, self._scoring.window)).to(self._hidden.device)
                mask = self._hidden.new_zeros(tokens, len(run.ancestors) + tokens)
                mask[:, -hidden.shape[1] :].masked_fill_(hidden, self._hidden)
            yield QueryBlock(slice(run.start, run.stop), keys, mask)

    def forward(self, block: QueryBlock, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (_by_head(each, qkv[1]) for each in qkv)
        scores = self._scores(query, key) + block.pattern
        lse = scores.logsumexp(-1, keepdim=True)
        return _by_token(scores.sub_(lse).exp_() @ value), _by_token(lse)[..., 0]

    def backward(self, block: QueryBlock, *saved: Tensor) -> tuple[Tensor, ...]:
        gradient, query, key, value, output = (_by_head(each, saved[2]) for each in saved[:5])
        scores = self._scores(query, key)
        weights = (scores + block.pattern).sub_(_by_head(saved[5][..., None], saved[2])).exp_()
        of_scores = (gradient @ value.mT).sub_((gradient * output).sum(-1, keepdim=True)).mul_(weights)
        if cap := self._scoring.softcap:
            of_scores *= 1 - (scores / cap).square()
        of_scores *= self._scoring.scale
        of_key = (of_scores.mT @ query).sum(1, keepdim=True)
        of_value = (weights.mT @ gradient).sum(1, keepdim=True)
        return _by_token(of_scores @ key), _by_token(of_key), _by_token(of_value)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * self._scoring.scale
        cap = self._scoring.softcap
        return (scores / cap).tanh() * cap if cap else scores


class CpuKernel(PlainKernel):
    """The same tiles, through torch's fused attention for CPUs."""

    def forward(self, block: QueryBlock, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
            *(each.transpose(0, 1)[None] for each in qkv), attn_mask=block.pattern, scale=self._scoring.scale
        )
        return output[0].transpose(0, 1), lse[0].T

    def backward(self, block: QueryBlock, *saved: Tensor) -> tuple[Tensor, ...]:
        batched = (each.transpose(0, 1)[None] for each in saved)
        gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *batched, 0.0, False, attn_mask=block.pattern, scale=self._scoring.scale
        )
        return tuple(each[0].transpose(0, 1) for each in gradients)


def _tile_starts(tree: TokenTree) -> list[int]:
    """Cuts each long branch into equal tiles, and joins short ones."""
    starts: list[int] = []
    may_join = False
    for start, stop in itertools.pairwise([*tree.branch_starts, len(tree.depths)]):
        is_short = stop - start < TILE_TOKENS // 4
        if not (is_short and may_join and stop - starts[-1] <= TILE_TOKENS // 2):
            tiles = -(-(stop - start) // TILE_TOKENS)
            starts += [start + (stop - start) * tile // tiles for tile in range(tiles)]
        may_join = is_short
    return starts


def _by_head(tensor: Tensor, key: Tensor) -> Tensor:
    """Returns `[key heads, heads for each, tokens, size]`, in float32 at least."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return torch.unflatten(wide.transpose(0, 1), 0, (key.shape[1], -1))


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1)
