"""Serves a batch, or one rank's share of it, to the trainer a page at a time."""

import functools

from msgspec.structs import replace

from rollout_service import wire
from rollout_service.core.ledger import BatchRecord
from rollout_service.errors import StepGone
from rollout_service.journal.shards import Shard, split, vision_of_batch
from rollout_service.journal.store import Store
from rollout_service.protocol import Page, PageQuery
from rollout_service.wire import StoredGroup

PAGE_BYTES = 8 * 2**20  # a page ends with the group that takes it to this size
LARGE_ROW_BYTES = 16 * 2**10


class Pages:
    """Answers a trainer's queries from the store's memory. The keywords are passed on, as fields of a `Page`."""

    def __init__(self, store: Store, *, packs: bool = False, shares: bool = False, temperature: float = 1.0) -> None:
        self._packs = packs
        self._shares = shares
        self._temperature = temperature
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
            trees = [shard.tree for shard in self._shards_for(query)] if is_shard else []
            return Page(
                lineage=ledger.weights.lineage,
                groups=groups,
                stats=batch.stats,
                metrics=self._store.metrics[query.step],
                loss_tokens=sum(ledger.queued[group_id][1].loss_tokens for group_id in batch.groups),
                lengths_by_rank=[tree.lengths for tree in trees] or None,
                shared_by_rank=[tree.shared for tree in trees] or None,
                packs=self._packs,
                shares=self._shares,
                temperature=self._temperature,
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
        for sample in self._shards_for(query)[query.rank].samples:
            position, index = divmod(sample, group_size)
            members.setdefault(batch.groups[position], []).append(index)
        parts = [_part_of(stored[group_id], indices, compact=query.compact) for group_id, indices in members.items()]
        # Every rank's tensors are to have the same form, also where its own share has no image.
        vision = vision_of_batch(stored[group_id] for group_id in batch.groups)
        return [replace(part, vision=vision) for part in parts] if vision else parts

    def _shards_for(self, query: PageQuery) -> list[Shard]:
        return self._shards_of(self._store.ledger.weights.lineage, query.step, query.world_size, query.keep_groups)

    def _shards(self, _lineage: int, step: int, world_size: int, keep_groups: bool) -> list[Shard]:
        """Splits a full batch among ranks. The lineage is only a cache key, since a rewind uses steps again."""
        groups = [self._store.groups[group_id] for group_id in self._store.ledger.batches[step].groups]
        return split(groups, world_size, keep_groups=keep_groups, shares=self._shares)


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
