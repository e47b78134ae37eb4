"""Splits a stored batch among a trainer's ranks, and measures how much of it is repeated."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollout_service import wire
from rollout_service.errors import InvalidRequest
from rollout_service.images.vision import Vision
from rollout_service.prefixes import PrefixTree, prefix_tree
from rollout_service.wire import StoredGroup

# At this position, attention doubles a token's cost. That is so for a dense model of 8 billion parameters.
_DOUBLING_POSITION = 24_000


class Shard(NamedTuple):
    """One rank's share of a batch: the indices of its samples, and the tree of their sequences."""

    samples: list[int]
    tree: PrefixTree


def vision_of_batch(groups: Iterable[StoredGroup]) -> Vision | None:
    """Returns the model's settings for images, or None if none of a batch's groups has an image."""
    return next(filter(None, (group.vision for group in groups)), None)


def _tree_of(groups: list[StoredGroup]) -> tuple[PrefixTree, list[int]]:
    """Returns the tree of a batch's sequences, and the index of the sample at each place in its order."""
    samples = [sample for group in groups for sample in wire.samples_of(group, copy=False)]
    owners = [index for index, sample in enumerate(samples) for _ in sample.sequences]
    tree = prefix_tree([sequence for sample in samples for sequence in sample.sequences], vision_of_batch(groups))
    return tree, [owners[index] for index in tree.order]


def repeated_share(groups: list[StoredGroup]) -> float | None:
    """Returns the share of a batch's tokens that repeat another sequence's prefix, or None if it has no tokens."""
    if not len(wire.samples_of(groups[0], copy=False)[0].prompt_ids):
        return None
    tree, _ = _tree_of(groups)
    return sum(tree.shared) / sum(tree.lengths)


def split(groups: list[StoredGroup], world_size: int, *, keep_groups: bool, shares: bool) -> list[Shard]:
    """Returns each rank's shard. `shares` says whether the model can read a shared prefix once."""
    group_size = len(groups[0].samples)
    try:
        check_divisible(len(groups), group_size, world_size, keep_groups=keep_groups)
    except InvalidRequest:  # the size of a full batch has passed this check
        raise InvalidRequest(
            f"The run's last batch is short: {world_size} ranks cannot share its "
            + (f"{len(groups)} groups" if keep_groups else f"{len(groups) * group_size} samples equally")
            + ". Fetch it whole, or acknowledge it unread."
        ) from None
    tree, owners = _tree_of(groups)
    unit = group_size if keep_groups else 1  # samples that go to one rank together
    places: list[list[int]] = [[] for _ in range(len(groups) * group_size // unit)]
    for place, sample in enumerate(owners):
        places[sample // unit].append(place)
    if keep_groups:
        by_rank = balanced(_work_of_groups(tree, places, shares=shares), world_size, at_most=len(places))
    else:
        tokens = [sum(tree.lengths[place] for place in each) for each in places]
        by_rank = balanced(tokens, world_size, at_most=len(places) // world_size)
    return [
        Shard(
            [sample for index in units for sample in range(index * unit, (index + 1) * unit)],
            tree.part(sorted(place for index in units for place in places[index])),
        )
        for units in by_rank
    ]


def _work_of_groups(tree: PrefixTree, places: list[list[int]], *, shares: bool) -> list[float]:
    """Estimates what each group adds to its rank's forward pass, in tokens at position 0."""

    def work(lengths: Sequence[int]) -> float:
        return sum(length + length**2 / (2 * _DOUBLING_POSITION) for length in lengths)

    groups = [tree.part(each) for each in places]
    if not shares:
        return [work(group.lengths) for group in groups]
    common = min(tree.shared[1:], default=0)  # such as a system prompt, which a rank reads for any of its groups
    return [work(group.lengths) - work([*group.shared, common]) for group in groups]


def balanced(loads: Sequence[float], world_size: int, *, at_most: int) -> list[list[int]]:
    """Deals loads to ranks, by index. The largest goes to the lightest rank that has fewer than `at_most`."""
    result: list[list[int]] = [[] for _ in range(world_size)]
    lightest = [(0.0, 0, rank) for rank in range(world_size)]  # load, count, rank
    for index in sorted(range(len(loads)), key=lambda index: -loads[index]):
        load, count, rank = heapq.heappop(lightest)
        result[rank].append(index)
        if count + 1 < at_most:
            heapq.heappush(lightest, (load + loads[index], count + 1, rank))
    return [sorted(each) for each in result]


def check_divisible(groups: int, group_size: int, world_size: int, *, keep_groups: bool = False) -> None:
    """Refuses a batch that the ranks cannot share, and names the nearest sizes that they could."""
    if keep_groups:
        if groups < world_size:
            raise InvalidRequest(
                f"With keep_groups, each of {world_size} ranks needs a group, and a batch has {groups}. "
                f"Leave keep_groups out, or use batch.groups {world_size} or more."
            )
        return
    samples = groups * group_size
    if samples % world_size == 0:
        return
    sizes = [size for size in range(1, samples + 1) if samples % size == 0]
    smaller = [size for size in sizes if size < world_size]
    larger = [size for size in sizes if size > world_size]
    near_sizes = smaller[-1:] + larger[:1]
    stride = world_size // math.gcd(world_size, group_size)  # every multiple of so many groups can be shared
    fewer_groups = groups // stride * stride
    near_groups = [count for count in (fewer_groups, fewer_groups + stride) if count]
    raise InvalidRequest(
        f"A batch of {groups} groups of {group_size} has {samples} samples, which {world_size} ranks cannot share "
        f"equally. Use world_size {_either(near_sizes)}, or batch.groups {_either(near_groups)}."
    )


def _either(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))
