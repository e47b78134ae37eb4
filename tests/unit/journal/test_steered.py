"""Changes to a live run, on their way through the journal into the history."""

import asyncio
from types import SimpleNamespace

import pytest

from rollout_service import ConfigError, open_run, wire
from rollout_service.actors.links import JournalLink
from rollout_service.actors.queue import Changes
from rollout_service.core.changes import Addition, Block, Mix
from rollout_service.core.ledger import Issued, Steered
from rollout_service.journal.store import Commit, Store
from tests.support.histories import Recording

BLOCK = Block(offset=0, size=9, checksum=1, rows=2)
ADDED = Steered([Addition(set_name="a", first_row=5, first_number=6, epoch=0, block=BLOCK)], "call")


def test_each_change_is_listed_once_through_replays_rewrites_and_a_rewind(tmp_path):
    with Recording(tmp_path) as run:
        run.batch({})
        run.commit([ADDED])
        run.rewind(0)
    for weight in (2, 3):
        with Recording(tmp_path) as run:
            run.commit([Steered([Mix(weights={"a": weight}, configured={"a": 1})])])
    assert run.store.ledger.steering.additions == ADDED.changes
    listed = open_run(tmp_path).changes().select(["number", "step", "lineage", "kind", "value"]).to_pylist()
    expected = [(1, 1, 0, "add_rows", 2), (2, 0, 1, "weight", 2), (3, 0, 1, "weight", 3)]
    assert [tuple(row.values()) for row in listed] == expected


def test_added_rows_are_not_dropped_for_a_change_of_settings(tmp_path):
    store = Store(tmp_path, {"seed": 0}, 0)
    store.write(Commit([ADDED], []))
    store.close()
    with pytest.raises(ConfigError, match="seed"):
        Store(tmp_path, {"seed": 1}, 0)


async def test_the_queue_has_applied_an_addition_before_it_hears_of_anything_later():
    async def commit(encoded):
        commits.append(wire.decode(encoded, Changes).entries)

    commits = []
    link = JournalLink(SimpleNamespace(commit=SimpleNamespace(remote=commit)))
    entries = [Issued(0, 0, 1), ADDED, Issued(1, 1, 2)]
    for entry in entries:
        link.add(entry)
    writing = asyncio.create_task(link.run())
    await link.flush()
    writing.cancel()
    assert commits == [entries[:2], entries[2:]]
