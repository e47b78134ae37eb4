"""A group's samples share their prompt, and groups a system prompt. A forward pass need read each only once."""

import itertools
from typing import NamedTuple

import torch


class PrefixTree(NamedTuple):
    """Packed sequences as one row, in which a prefix that several have stands once."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    attention_mask: torch.Tensor  # true where the row's token may see the column's
    places: torch.Tensor  # in this row, of each of the packed tokens


def merge_prefixes(input_ids: torch.Tensor, cu_seqlens: torch.Tensor) -> PrefixTree:
    """Takes the tensors of a micro-batch."""
    ids = input_ids[0].tolist()
    sequences = [(ids[start:end], start) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    places = torch.empty(len(ids), dtype=torch.long)
    seen_until = torch.empty_like(places)  # for a token of the tree, the end of those that follow from it
    tokens: list[int] = []
    positions: list[int] = []
    previous: list[int] = []
    path = places[:0]
    # Sorted, a sequence shares most with the one before it, and all that follows from a token comes in one run.
    for sequence, start in sorted(sequences):
        shared = _shared_length(previous, sequence)
        path = torch.cat([path[:shared], len(tokens) + torch.arange(len(sequence) - shared)])
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        places[start : start + len(sequence)] = path
        seen_until[path] = len(tokens)
        previous = sequence
    device = input_ids.device
    order = torch.arange(len(tokens), device=device)
    visible = (order <= order[:, None]) & (order[:, None] < seen_until[: len(tokens)].to(device))
    return PrefixTree(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.tensor([positions], device=device),
        attention_mask=visible[None, None],
        places=places.to(device),
    )


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
