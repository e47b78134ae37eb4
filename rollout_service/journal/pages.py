"""The trainer's view of the store: a batch, or one rank's share of it, a page at a time."""

from msgspec.structs import replace

from rollout_service.core.control import check_lineage
from rollout_service.core.ledger import BatchRecord
from rollout_service.core.sharding import shards
from rollout_service.errors import InvalidRequest, StepGone
from rollout_service.journal.store import Store
from rollout_service.protocol import Page, PageQuery
from rollout_service.wire import StoredGroup

PAGE_BYTES = 32 * 2**20


def page_of(store: Store, query: PageQuery) -> Page | None:
    """None if there is nothing new yet."""
    ledger = store.ledger
    check_lineage(ledger, query.lineage)
    if query.step < ledger.next_step:
        raise StepGone(
            f"Step {query.step} is gone: the first that has not been acknowledged is {ledger.next_step}. "
            f"Go on from there, or call rewind({query.step}, weights) to train from an older checkpoint."
        )
    batch = ledger.batches.get(query.step)
    if not batch or (not batch.stats and (query.whole or query.rejected or query.world_size > 1)):
        return None
    remaining = _groups(store, batch, query)[query.start :]
    groups, size = [], 0
    for group in remaining:
        if size < PAGE_BYTES:
            groups.append(group)
            size += sum(map(len, group.samples))
    if batch.stats and len(groups) == len(remaining):
        loss_tokens = sum(ledger.queued[group_id][1].loss_tokens for group_id in batch.groups)
        return Page(ledger.weights.lineage, groups, batch.stats, loss_tokens)
    return Page(ledger.weights.lineage, groups) if groups else None


def _groups(store: Store, batch: BatchRecord, query: PageQuery) -> list[StoredGroup]:
    if query.rejected:
        return [store.groups[group_id] for group_id in batch.dropped if group_id in store.groups]
    groups = [store.groups[group_id] for group_id in batch.groups]
    if query.world_size == 1:
        return groups
    summaries = [store.ledger.queued[group_id][1] for group_id in batch.groups]
    lengths = [summary.prompt_tokens + length for summary in summaries for length in summary.lengths]
    if len(lengths) % query.world_size:
        raise InvalidRequest(
            f"The run's last batch is short: {query.world_size} ranks cannot share its {len(lengths)} samples "
            "equally. Fetch it whole, or acknowledge it unread."
        )
    members: dict[int, list[int]] = {}
    for sample in shards(lengths, query.world_size)[query.rank]:
        position, index = divmod(sample, len(groups[0].samples))
        members.setdefault(position, []).append(index)
    return [_part_of(groups[position], indices) for position, indices in members.items()]


def _part_of(group: StoredGroup, indices: list[int]) -> StoredGroup:
    return replace(
        group, samples=[group.samples[i] for i in indices], advantages=[group.advantages[i] for i in indices]
    )
