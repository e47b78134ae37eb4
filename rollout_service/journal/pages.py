"""Serves a batch, or one rank's share of it, to the trainer a page at a time."""

import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rollout_service import wire
from rollout_service.core.ledger import BatchRecord
from rollout_service.errors import InvalidRequest, StepGone
from rollout_service.journal.store import Store
from rollout_service.protocol import Page, PageQuery
from rollout_service.wire import StoredGroup

PAGE_BYTES = 8 * 2**20  # a page ends with the group that takes it to this size
LARGE_ROW_BYTES = 16 * 2**10


class _Shards(NamedTuple):
    """A batch's split among ranks: the indices of each rank's samples, and the lengths of their sequences."""

    samples: list[list[int]]
    lengths: list[list[int]]


class Pages:
    """Answers a trainer's queries from the store's memory. `packs` says whether the model can pack sequences."""

    def __init__(self, store: Store, *, packs: bool = False) -> None:
        self._packs = packs
        self._store = store
        self._shards_of = functools.lru_cache(maxsize=8)(self._shards)  # every rank asks, for each of its pages

    def page(self, query: PageQuery) -> Page | None:
        """Returns the next page for a query, or None if there is nothing new yet."""
        self._store.check_in_place()
        ledger = self._store.ledger
        ledger.check_lineage(query.lineage)
        if query.step < ledger.next_step:
            raise StepGone(
                f"Step {query.step} is gone: the first that has not been acknowledged is {ledger.next_step}. "
                f"Go on from there, or call rewind({query.step}, weights) to train from an older checkpoint."
            )
        if query.rejected and query.step == ledger.filling:  # for the end of a run, when no batch will report them
            return Page(ledger.weights.lineage, _first_page(self._stored(sorted(ledger.unreported)), query))
        batch = ledger.batches.get(query.step)
        if not batch:
            return None
        is_full = bool(batch.stats)
        needs_full_batch = query.whole or query.rejected or query.world_size > 1
        if needs_full_batch and not is_full:
            return None
        wanted = self._groups(batch, query)
        groups = _first_page(wanted, query)
        if is_full and query.start + len(groups) >= len(wanted):
            is_shard = query.world_size > 1 and not query.rejected
            return Page(
                lineage=ledger.weights.lineage,
                groups=groups,
                stats=batch.stats,
                metrics=self._store.metrics[query.step],
                loss_tokens=sum(ledger.queued[group_id][1].loss_tokens for group_id in batch.groups),
                lengths_by_rank=self._shards_for(query).lengths if is_shard else None,
                packs=self._packs,
            )
        return Page(ledger.weights.lineage, groups) if groups else None

    def _groups(self, batch: BatchRecord, query: PageQuery) -> list[StoredGroup]:
        if query.rejected:
            return self._stored(batch.dropped)
        if query.world_size == 1:
            return [self._store.groups[group_id] for group_id in batch.groups]
        return self._share_of_rank(batch, query)

    def _stored(self, dropped: list[int]) -> list[StoredGroup]:
        """Returns those of these dropped groups that the store has. Only an export keeps any."""
        return [self._store.groups[group_id] for group_id in dropped if group_id in self._store.groups]

    def _share_of_rank(self, batch: BatchRecord, query: PageQuery) -> list[StoredGroup]:
        stored = self._store.groups
        group_size = len(stored[batch.groups[0]].samples)
        members: dict[int, list[int]] = {}  # the rank's samples in each group
        for sample in self._shards_for(query).samples[query.rank]:
            position, index = divmod(sample, group_size)
            members.setdefault(batch.groups[position], []).append(index)
        parts = [_part_of(stored[group_id], indices, compact=query.compact) for group_id, indices in members.items()]
        # Every rank's tensors are to have the same form, also where its own share has no image.
        vision = next(filter(None, (stored[group_id].vision for group_id in batch.groups)), None)
        return [replace(part, vision=vision) for part in parts] if vision else parts

    def _shards_for(self, query: PageQuery) -> _Shards:
        return self._shards_of(self._store.ledger.weights.lineage, query.step, query.world_size)

    def _shards(self, _lineage: int, step: int, world_size: int) -> _Shards:
        """Splits a full batch among ranks. The lineage is only a cache key, since a rewind uses steps again."""
        groups = [self._store.groups[group_id] for group_id in self._store.ledger.batches[step].groups]
        # The ledger's lengths will not do: an episode may have a prompt of its own, and several sequences.
        lengths = [wire.sequence_lengths(sample, group) for group in groups for sample in group.samples]
        if len(lengths) % world_size:
            raise InvalidRequest(
                f"The run's last batch is short: {world_size} ranks cannot share its {len(lengths)} samples "
                "equally. Fetch it whole, or acknowledge it unread."
            )
        samples = shards([sum(each) for each in lengths], world_size)
        return _Shards(samples, [[length for sample in shard for length in lengths[sample]] for shard in samples])


def _first_page(groups: list[StoredGroup], query: PageQuery) -> list[StoredGroup]:
    """Returns as many groups from `query.start` on as make up one page."""
    page = []
    size = 0
    for group in groups[query.start :]:
        if size >= PAGE_BYTES:
            break
        page.append(group if query.compact else wire.with_prompts_in_samples(group))
        size += page[-1].size
    return page


def _part_of(group: StoredGroup, indices: list[int], *, compact: bool) -> StoredGroup:
    """Returns a group with only these samples. A compact page leaves out a large row, which few ranks read."""
    samples = [group.samples[i] for i in indices]
    return replace(
        group,
        row=b"" if compact and len(group.row) > LARGE_ROW_BYTES else group.row,
        samples=samples,
        images=wire.images_for(samples, group.images),
        advantages=[group.advantages[i] for i in indices],
    )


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
