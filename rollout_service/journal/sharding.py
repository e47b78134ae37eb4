"""Splits a batch among a trainer's ranks."""

import heapq
import math
from collections.abc import Sequence

from rollout_service.errors import InvalidRequest


def check_divisible(groups: int, group_size: int, world_size: int) -> None:
    """Refuses a batch that the ranks cannot share equally, and names the nearest sizes that they could."""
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


def shards(lengths: Sequence[int], world_size: int) -> list[list[int]]:
    """Gives each rank equally many samples, by index. The longest goes to the lightest rank that is not yet full."""
    per_rank = len(lengths) // world_size
    result: list[list[int]] = [[] for _ in range(world_size)]
    lightest = [(0, rank) for rank in range(world_size)]
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        tokens, rank = heapq.heappop(lightest)
        result[rank].append(sample)
        if len(result[rank]) < per_rank:
            heapq.heappush(lightest, (tokens + lengths[sample], rank))
    return [sorted(shard) for shard in result]


def _either(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))
