"""Rows from a client's arguments to every actor's table, with no service between them."""

import asyncio
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service import ConfigError, InvalidRequest, StorageError, wire
from rollout_service.actors.queue import Assembly, Changes, Queue
from rollout_service.client import steering
from rollout_service.config.prompts import PromptsConfig
from rollout_service.core.changes import Addition, ticket_of
from rollout_service.core.commands import Assemble
from rollout_service.core.ledger import Ledger, Steered
from rollout_service.episodes.messages import Payload
from rollout_service.prompts import table as table_module
from rollout_service.prompts.added import AddedRows
from rollout_service.prompts.table import load_table
from rollout_service.prompts.uploads import RowUploads
from rollout_service.protocol import AddRows
from tests.support.histories import group_of
from tests.support.world import config_of

PNG = b"\x89PNG\r\n\x1a\n"


class Folder:
    """The sets `a` and `b` have two rows each."""

    def __init__(self, path):
        self.path = path
        self.ledger = Ledger.starting_at(0)
        for name in "ab":
            (path / f"{name}.csv").write_text("question,answer\none,1\ntwo,2\n")
        settings = {"prompt_field": "question", "template": "Q: {prompt}", "limit": 2}
        sources = [PromptsConfig(path=path / f"{name}.csv", **settings) for name in "ab"]
        self.sent = pickle.dumps(dataclasses.replace(load_table(sources, lambda _: True, path), added=AddedRows(path)))

    def table(self):
        table = pickle.loads(self.sent)
        table.follow(self.ledger)
        return table

    async def add(self, rows, name="a"):
        async def pieces():
            yield content

        content, file = steering.upload_of(rows)
        uploads = RowUploads(pickle.loads(self.sent))
        block = uploads.store(AddRows(id="1", upload=await uploads.receive(pieces()), file=file), name)
        added = self.ledger.steering.added
        first = {"first_row": 4 + sum(added.values()), "first_number": 3 + added.get(name, 0)}
        self.ledger.apply(Steered([Addition(set_name=name, epoch=0, block=block, **first)]))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


async def test_added_rows_are_numbered_on_in_their_set_and_read_as_its_file_is(folder):
    early = folder.table()
    await folder.add([{"Question": "x", "answer": 10**30, "level": np.int64(2)}, {"question": " ", "answer": 1}])
    (folder.path / "more*.csv").write_text("question;answer\ny;4\nz;5\nw;6\n")
    await folder.add(folder.path / "more*.csv", "b")
    await folder.add([{"question": "v", "answer": 0.5}])
    early.follow(folder.ledger)
    for table in (early, folder.table()):
        names = [table.name(row) for row in range(len(table))]
        assert names == ["a:1", "a:2", "b:1", "b:2", "a:3", "a:4", "b:3", "b:4", "b:5", "a:5"]
        assert [table.row_named(name) for name in [*names, "a:6"]] == [*range(10), None]
        assert [table.source_of(row).label for row in range(10)] == [name[0] for name in names]
        assert wire.decode_row(table.row(4)) == wire.Row("Q: x", str(10**30), {"level": 2})
        assert wire.decode_row(table.row(8)) == wire.Row("Q: w", "6", {})
        assert (table.blanks, table.answer_types[9]) == ({5: "its prompt is empty (row 2)"}, wire.AnswerType.FLOAT)
        assert (table.visit_of(7), table.visit_of(ticket_of(3, 9, 4))) == ((1, 3), (3, 9))


async def test_a_filter_may_ask_for_an_added_rows_group_before_the_queue_has_heard_of_the_row(folder):
    await folder.add([{"question": "three", "answer": 3}])
    spec = SimpleNamespace(config=config_of(history=False), run_dir=folder.path, identity={}, enter_process=lambda: 0)
    spec.model, spec.keep_failed = SimpleNamespace(vision=None, packs=True, shares=True), False
    queue = Queue(spec, {None: pickle.loads(folder.sent)})
    await queue.open()
    await queue.store(wire.encode([Payload(0, 1, *group_of(0, version=0, rewards=[1.0])[0].samples)]))
    command = Assemble(group_id=0, ticket=ticket_of(0, 4, 4), attempts=[1], advantages=[0.0])
    asking = asyncio.create_task(queue.group(wire.encode(Assembly(command, np.zeros(1, np.int32)))))
    await queue.commit(wire.encode(Changes(entries=[Steered(folder.ledger.steering.additions)])))
    assert wire.open_group(wire.decode(await asking, wire.StoredGroup)).prompt == "Q: three"


async def test_bytes_in_a_dict_arrive_as_those_in_parquet_do(folder):
    rows = [{"question": b"text", "answer": "1", "image": PNG}]
    pq.write_table(pa.Table.from_pylist(rows), folder.path / "more.parquet")
    await folder.add(rows)
    await folder.add(folder.path / "more.parquet")
    assert folder.table().row(4) == folder.table().row(5)
    assert b"iVBORw0KGgo=" in folder.table().row(4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "x", "answer": 1}, {"question": "y"}], "The rows for a, row 2: there is no field 'answer'"),
        ([{"prompt": "x", "answer": 1, 2: 3}], "row 1: there is no field 'question', only 'prompt', 'answer', '2'"),
        ([{"question": "x", "answer": PNG}], "row 1: holds bytes that are not text"),
        ([{"question": "x" * 600, "answer": 1}] * 2, "One call may add at most"),
        ([{"question": object()}], "Row 1 cannot be sent"),
        ([{"question": "\ud800"}], "Row 1 cannot be sent"),
        (["x"], "Row 1 is 'x', where a dict is expected"),
        ({"question": "x"}, "rows must be a list of dicts"),
        ([], "there are none"),
        ("bad.jsonl", r"/bad\.jsonl, line 2: not valid JSON"),
        ("bad.doc", r"/bad\.doc: cannot tell the format"),
        ("missing.jsonl", r"Cannot read the rows in .*missing\.jsonl"),
    ],
)
async def test_bad_rows_are_refused_by_name_and_none_is_stored(folder, monkeypatch, rows, message):
    monkeypatch.setattr(table_module, "MAX_ROWS_BYTES", 1000)
    monkeypatch.chdir(folder.path)
    for name in ("bad.jsonl", "bad.doc"):
        (folder.path / name).write_text('{"question": "x", "answer": 1}\n{oops\n')
    with pytest.raises(InvalidRequest, match=message):
        await folder.add(rows)
    assert not (folder.path / "rows" / "added").exists()


async def test_a_torn_write_is_passed_over_but_damage_and_a_renamed_set_are_refused(folder):
    file = folder.path / "rows" / "added"
    await folder.add([{"question": "x", "answer": 1}])
    file.write_bytes(file.read_bytes() + b"half of a block")
    await folder.add([{"question": "y", "answer": 1}])
    assert wire.decode_row(folder.table().row(5)).prompt == "Q: y"

    table = pickle.loads(folder.sent)
    renamed = dataclasses.replace(table, sources=[table.sources[0].model_copy(update={"name": "c"}), table.sources[1]])
    with pytest.raises(ConfigError, match="rows were added to the set 'a', so it must keep that name"):
        renamed.follow(folder.ledger)
    file.write_bytes(file.read_bytes().replace(b"Q: y", b"Q: z"))
    with pytest.raises(StorageError, match="damaged at the rows from a:4 on"):
        folder.table()


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), True, "1", None])
def test_the_client_names_a_value_that_is_no_weight_and_no_limit(value):
    with pytest.raises(InvalidRequest, match="The weight of a must be"):
        steering.checked_weights({"a": value})
    with pytest.raises(InvalidRequest, match="max_new_tokens must be"):
        steering.checked_limits({"a": value})
