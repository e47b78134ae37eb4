"""Splits sequences into micro-batches. Every rank does this alone, and all arrive at the same number of them."""

import bisect
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple


def plan(lengths: Sequence[int], lengths_by_rank: Iterable[Sequence[int]], max_tokens: int) -> list[list[int]]:
    """Returns this rank's micro-batches, as indices into `lengths`. Some are empty if it has too few sequences."""
    count = 1
    for each in [lengths, *lengths_by_rank]:
        count = _fewest(each, max_tokens, at_least=count)
    micro_batches = _deal(lengths, count, max_tokens)
    assert micro_batches
    return [sorted(members) for members in micro_batches]


def _fewest(lengths: Sequence[int], max_tokens: int, *, at_least: int) -> int:
    """Returns the smallest number of micro-batches, from `at_least` on, that these sequences fit into."""
    # What `_deal` fits into some number also fits into any larger one, so the order of the ranks does not matter.

    def fits(count: int) -> bool:
        return _deal(lengths, count, max_tokens) is not None

    if fits(at_least):
        return at_least
    return bisect.bisect_left(range(len(lengths)), True, lo=at_least, key=fits)


def _deal(lengths: Sequence[int], count: int, max_tokens: int) -> list[list[int]] | None:
    """Puts each sequence, longest first, into the lightest of `count` micro-batches. Returns None if one overflows."""
    members: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, 0, index) for index in range(count)]  # tokens, sequences, index
    for sequence in sorted(range(len(lengths)), key=lambda sequence: -lengths[sequence]):
        tokens, sequences, index = lightest[0]
        if sequences and tokens + lengths[sequence] > max_tokens:
            return None
        members[index].append(sequence)
        heapq.heapreplace(lightest, (tokens + lengths[sequence], sequences + 1, index))
    return members


class _Part(NamedTuple):
    """Sequences that will be in one micro-batch: their unique tokens, and their places in the tree's order."""

    tokens: int
    places: list[int]


def plan_shared(lengths: Sequence[int], shared: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Cuts a `PrefixTree` into micro-batches by unique tokens. Returns the places of each, largest first.

    It works from the leaves up. Two parts that are joined at a fork save the tokens above it, so the deepest forks are
    joined first, and a subtree that fits stays whole.
    """
    forks: list[tuple[int, list[list[_Part]]]] = []  # the open ones: each one's depth, and its children's parts
    for place, length in enumerate(lengths):
        parts = [_Part(length, [place])]
        depth = shared[place + 1] if place + 1 < len(lengths) else -1  # at which the next sequence forks off
        while forks and forks[-1][0] > depth:
            deeper, children = forks.pop()
            parts = _joined([*children, parts], deeper, max_tokens)
        if forks and forks[-1][0] == depth:
            forks[-1][1].append(parts)
        else:
            forks.append((depth, [parts]))
    # FSDP's ranks wait for each other in every micro-batch, so those of one size should meet.
    return [sorted(part.places) for part in reversed(parts)]


def _joined(children: list[list[_Part]], depth: int, max_tokens: int) -> list[_Part]:
    """Packs the parts below one fork by best fit, largest first. Each list of parts ascends by tokens.

    No two parts of one child fit together, or they would have been joined. So any that do share just `depth` tokens.
    """
    parts = max(children, key=len)  # it is kept as it is, so that a long chain of forks takes no quadratic time
    for part in sorted((part for child in children if child is not parts for part in child), reverse=True):
        added = part.tokens - depth
        fullest = bisect.bisect_right(parts, max_tokens - added, key=lambda each: each.tokens) - 1
        if fullest >= 0:
            other = parts.pop(fullest)
            other.places.extend(part.places)
            part = _Part(other.tokens + added, other.places)
        bisect.insort(parts, part)
    return parts
