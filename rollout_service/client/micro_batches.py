"""Splits sequences into micro-batches. Every rank does this alone, and all arrive at the same number of them."""

import bisect
import heapq
from collections.abc import Iterable, Sequence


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
