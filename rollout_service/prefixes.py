"""Finds the prefixes that a batch's sequences share. The service and every client arrive at the same tree."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollout_service.images.tensors import image_starts
from rollout_service.images.vision import Vision
from rollout_service.records import Array, TokenSequence

# Sequences are compared a block at a time, so that little is copied and nothing is read past their first difference.
_BLOCK_TOKENS = 4096
_BYTES_AT_ONCE = 32 * 2**20
_ID = np.dtype(">i4")  # whose bytes sort as its values do


class PrefixTree(NamedTuple):
    """Sequences in depth-first order, in which each shares its longest prefix with a neighbour.

    `order` has their indices, `lengths` their tokens, and `shared` how many of those each has in common with the one
    before it.
    """

    order: list[int]
    lengths: list[int]
    shared: list[int]

    def part(self, places: Sequence[int]) -> "PrefixTree":
        """Returns the tree of the sequences at these places in the order, which must ascend."""
        shared = [min(self.shared[before + 1 : place + 1]) for before, place in itertools.pairwise(places)]
        return PrefixTree(
            [self.order[place] for place in places], [self.lengths[place] for place in places], [0, *shared]
        )


def prefix_tree(sequences: Sequence[TokenSequence], vision: Vision | None) -> PrefixTree:
    """Sorts sequences into their tree. Tokens count as equal only if their images and their routing are equal too."""
    images = {image: number for number, image in enumerate(sorted({i for each in sequences for i in each.images}))}
    paths = [_Path(sequence, vision, images) for sequence in sequences]
    order, shared = zip(*_depth_first(paths), strict=True)
    return PrefixTree(list(order), [paths[index].tokens for index in order], list(shared))


class _Path:
    """One sequence as a string of bytes, with all that decides the model's state at each token."""

    def __init__(self, sequence: TokenSequence, vision: Vision | None, images: dict[bytes, int]) -> None:
        self.tokens = len(sequence.prompt_ids) + len(sequence.logprobs)
        self._prompt = sequence.prompt_ids
        self._response = sequence.response_ids
        if vision and sequence.images:
            # All images have the same ids. With a number of its own at its first token, none is shared in part.
            ids = np.concatenate([self._prompt, self._response])
            ids[image_starts(ids, sequence.images, vision)] = [~images[image] for image in sequence.images]
            self._prompt = ids
            self._response = ids[:0]
        self._routing = sequence.routed_experts
        self.token_bytes = _ID.itemsize + (0 if self._routing is None else self._routing[:1].nbytes)

    def block(self, start: int, stop: int) -> bytes:
        prompt = len(self._prompt)
        parts = [self._prompt[start:stop], self._response[max(start - prompt, 0) : max(stop - prompt, 0)]]
        ids = np.concatenate(parts, dtype=_ID, casting="unsafe")
        if self._routing is None:
            return ids.tobytes()
        routing = self._routing[start:stop]  # the last token has none, so it is left out and never shared
        return np.hstack([_bytes_by_token(ids[: len(routing)]), _bytes_by_token(routing)]).tobytes()


def _bytes_by_token(values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), values[:1].nbytes)


def _depth_first(paths: list[_Path]) -> Iterator[tuple[int, int]]:
    """Yields each path's index in sorted order, with the number of tokens that it shares with the one before."""
    token_bytes = max(path.token_bytes for path in paths)
    # Each entry has paths that are equal up to `start`, and what the first of them will share with the one before.
    pending = [(list(range(len(paths))), 0, 0)]
    while pending:
        members, start, shared = pending.pop()
        if len(members) == 1:
            yield members[0], shared
            continue
        stop = start + min(max(_BYTES_AT_ONCE // (len(members) * token_bytes), 1), _BLOCK_TOKENS)
        by_block: dict[bytes, list[int]] = {}
        for index in members:
            by_block.setdefault(paths[index].block(start, stop), []).append(index)
        blocks = sorted(by_block)
        in_common = [shared, *(start + _equal_bytes(*pair) // token_bytes for pair in itertools.pairwise(blocks))]
        runs = []
        for block, common in zip(blocks, in_common, strict=True):
            first, *others = by_block[block]
            end = start + len(block) // token_bytes
            if end == stop:
                runs.append(([first, *others], stop, common))
            else:  # these have ended, and are equal
                runs += [([first], end, common), *(([index], end, end) for index in others)]
        pending += reversed(runs)


def _equal_bytes(first: bytes, second: bytes) -> int:
    """Returns the length of the common prefix of two strings of bytes, of which the first sorts before the second."""
    if second.startswith(first):
        return len(first)
    length = min(len(first), len(second))
    return int((np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)).argmax())
