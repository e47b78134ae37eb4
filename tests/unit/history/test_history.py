import errno
import itertools
import json
import math
import os
import random
import shutil
import threading
from datetime import date

import duckdb
import msgspec
import pandas as pd
import pyarrow.compute as pc
import pytest

from rollout_service import InvalidRequest, StorageError, open_run
from rollout_service.config.schema import HistoryConfig
from rollout_service.history import browse, recorder, sample_file, writer
from rollout_service.history.browse import previews
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.sample_table import EXPORT_SCHEMA, LARGE_FIELD_BYTES
from rollout_service.history.writer import HistoryWriter
from rollout_service.journal import store
from tests.support.histories import Recording

KEPT = {}
WRONG = {"rewards": (0.0, 0.0), "rejected_for": "all_wrong", "prompt_id": "train:2"}


def rows(table, *columns):
    return [tuple(row.values()) for row in table.select(columns).to_pylist()]


def fates(run_dir):
    """Of each group, by its first sample."""
    found = rows(open_run(run_dir).samples(), "sample", "step", "group_id", "fate", "rewound")
    return sorted(row[1:] for row in found if not row[0])


def size_of(run_dir):
    return sum(path.stat().st_size for path in (run_dir / "history").rglob("*") if path.is_file())


def test_each_sample_is_there_with_its_fate(tmp_path):
    unscored = {"failed": "the reward raised KeyError", "rewards": [math.nan]}
    with Recording(tmp_path) as run:
        run.batch(WRONG, unscored, {"failed": "no luck", "rewards": []}, {"notes": {"judge": "fine ✓"}})
    samples = open_run(tmp_path).samples(0).sort_by("group_id")
    assert samples.select(EXPORT_SCHEMA.names).schema == EXPORT_SCHEMA
    assert rows(samples, "fate", "reason", "cause", "text", "reward", "accepted") == [
        ("rejected", "all_wrong", None, "answer 0.0", 0, False),
        ("rejected", "all_wrong", None, "answer 0.1", 0, False),
        ("failed", "reward", "the reward raised KeyError", "answer 1.0", None, False),
        ("failed", "reward", "no luck", None, None, False),
        ("delivered", None, None, "answer 3.0", 0, True),
        ("delivered", None, None, "answer 3.1", 1, True),
    ]
    last = rows(samples, "answer", "scores", "notes", "prompt_ids", "versions", "newest_version", "response_tokens")[-1]
    assert last == ("42", '{"math": 1.0}', '{"judge": "fine ✓"}', [7, 8], [0, 0, 0], 0, 3)


def test_by_default_the_tokens_are_left_out_and_their_versions_kept(tmp_path):
    with Recording(tmp_path, tokens=HistoryConfig().tokens) as run:
        run.batch(WRONG, {"failed": "no luck", "rewards": []}, KEPT, WRONG)
    samples = open_run(tmp_path).samples().filter(pc.field("fate") != "failed")
    assert rows(samples, "response_ids", "logprobs", "versions", "response_tokens") == [(None, None, [0, 0, 0], 3)] * 6


def test_duckdb_and_pandas_read_the_files_and_see_no_rewound_sample(tmp_path):
    with Recording(tmp_path) as run:
        for _ in range(3):
            run.batch(WRONG, KEPT)
        run.rewind(1)
        run.batch({"scores": {"math": 1.0, "style": 0.25}})
    history = tmp_path / "history"
    query = f"SELECT step, max((scores ->> 'style')::DOUBLE) FROM '{history}/samples/*.parquet' GROUP BY 1 ORDER BY 1"
    assert duckdb.sql(query).fetchall() == [(0, None), (1, 0.25)]
    assert list(pd.read_parquet(history / "samples").group_id) == [1, 1, 0, 0, 6, 6]
    steps = pd.read_parquet(history / "steps.parquet")
    assert list(steps["score/style/after_filter"].isna()) == [True, True, True, False]


def test_rewound_steps_are_marked_and_leave_the_prompts_record(tmp_path):
    with Recording(tmp_path) as run:
        for _ in range(3):
            run.batch(WRONG, KEPT)
            run.update()
            run.evaluate("test", {"rewards": (1.0,)})
        run.batch(WRONG, seal=False)
        run.rewind(1)
        run.evaluate("test", {"rewards": (0.0,)})
        run.batch({"rewards": (1.0, 1.0, 1.0, 0.5)})
    history = open_run(tmp_path)
    assert rows(history.steps(), "step", "lineage", "rewound", "acknowledged") == [
        (0, 0, False, True),
        (1, 0, True, True),
        (2, 0, True, True),
        (1, 1, False, False),
    ]
    assert set(rows(history.samples(1), "lineage", "rewound")) == {(0, True), (1, False)}
    evaluated = [(1, 1, True), (2, 1, True), (3, 1, True), (1, 0, False)]
    assert rows(history.evaluations(), "version", "mean_reward", "rewound") == evaluated
    assert set(rows(history.samples(evaluation="test"), "step", "reward", "rewound")) == set(evaluated)
    listings = [browse.groups(HistoryFolder(tmp_path), browse.GroupsQuery(step=step)) for step in (1, 2)]
    assert [(each["stored"], each["made"]) for each in listings] == [(1, 1), (0, 0)]
    assert rows(history.prompts(), "prompt_id", "visits", "pass_rate", "mean_reward", "steps", "pass_rates") == [
        ("train:2", 1, 0, 0, [0], [0]),
        ("train:1", 2, 0.625, 0.6875, [0, 1], [0.5, 0.75]),
    ]


def test_prompts_pass_by_a_named_score_even_after_thinning(tmp_path):
    shaped = {"rewards": (0.5, -0.5), "scores": lambda index: {"math": 1.0 - index, "length": -0.5}}
    with Recording(tmp_path) as run:
        run.batch(shaped, {"prompt_id": "code:1", "scores": {"tests": 1.0}})
        run.batch(shaped | {"prompt_id": "train:2", "rejected_for": "too_easy"}, seal=False)
    for path in (tmp_path / "history/samples").glob("*.parquet"):
        path.unlink()
    history = open_run(tmp_path)
    assert rows(history.prompts(), "prompt_id", "pass_rate") == [("train:1", 0), ("code:1", 0.5), ("train:2", 0)]
    by_math = rows(history.prompts(pass_score="math"), "prompt_id", "pass_rate", "mean_reward")
    assert by_math == [("train:1", 0.5, 0), ("train:2", 0.5, 0)]
    listing = browse.prompts(HistoryFolder(tmp_path), browse.PromptsQuery(pass_score="math"))
    assert (listing["total"], listing["never_solved"], listing["scores"]) == (2, 0, ["length", "math", "tests"])
    with pytest.raises(InvalidRequest, match=r"no sample has a score 'maths', only length, math, tests"):
        history.prompts(pass_score="maths")


def test_groups_of_a_batch_that_never_fills_are_kept_and_join_it_after_a_resume(tmp_path):
    with Recording(tmp_path) as run:
        run.batch(WRONG, WRONG, seal=False)
    assert fates(tmp_path) == [(0, 0, "rejected", False), (0, 1, "rejected", False)]
    assert rows(open_run(tmp_path).prompts(), "prompt_id", "visits", "pass_rate") == [("train:2", 2, 0)]
    with Recording(tmp_path) as run:
        run.batch(KEPT, WRONG)  # the last was admitted after the batch's own, so the next batch reports it
    assert [row[:2] for row in fates(tmp_path)] == [(0, 0), (0, 1), (0, 2), (1, 3)]
    assert rows(open_run(tmp_path).steps(), "rejected/all_wrong", "restarts") == [(2, 1)]


def test_a_crash_at_any_write_leaves_each_delivered_group_exactly_once(tmp_path, monkeypatch):
    """The folder is copied before each sync of the history, and each copy is resumed."""
    monkeypatch.setattr(writer, "HELD_SECONDS", -1)
    monkeypatch.setattr(recorder, "ROUND_SECONDS", 600)
    copies, sync = [], os.fsync

    def copy_and_sync(descriptor):
        if threading.current_thread().name == "history":
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy-{len(copies)}"))
        sync(descriptor)

    with Recording(tmp_path / "run") as run:
        for _ in range(3):
            run.batch(WRONG, KEPT, WRONG)
            run.update()
        run.rewind(2)
        run.batch(KEPT, WRONG)
        monkeypatch.setattr(os, "fsync", copy_and_sync)
    monkeypatch.undo()
    expected = [(0, 1, False), (1, 4, False), (2, 7, True), (2, 9, False)]
    assert len(copies) > 20
    for copy in copies:
        with Recording(copy):
            pass
        found = fates(copy)
        assert [(step, group, rewound) for step, group, fate, rewound in found if fate == "delivered"] == expected
        assert len({row[1] for row in found}) == len(found)
        assert rows(open_run(copy).steps(), "step", "rewound") == [(step, rewound) for step, _, rewound in expected]
        assert pd.read_parquet(copy / "history/groups").group_id.tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 9]
        assert len(pd.read_parquet(copy / "history/samples")) == 2 * sum(not row[3] and row[0] < 3 for row in found)


def test_no_batch_waits_for_the_history_and_the_journal_keeps_what_that_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SLACK_BYTES", 100_000)
    go_on, take = threading.Event(), HistoryWriter.take
    with Recording(tmp_path / "run") as run:
        monkeypatch.setattr(HistoryWriter, "take", lambda *arguments: go_on.wait() and take(*arguments))
        steps = 0
        for _ in range(3):
            run.batch(KEPT)
            while not (tmp_path / "run/journal.new").exists():
                steps += 1
                run.update()
                run.batch(KEPT)
        assert not run.store._rewrite.ready
        shutil.copytree(tmp_path / "run", tmp_path / "crashed")
        go_on.set()
    with Recording(tmp_path / "crashed"):
        pass
    assert [row[0] for row in fates(tmp_path / "crashed")] == list(range(steps + 3))


def test_a_history_that_is_turned_on_later_begins_with_the_batches_that_wait(tmp_path):
    with Recording(tmp_path, history=False) as run:
        run.batch(KEPT)
        run.update()
        run.batch(WRONG, KEPT)
    with pytest.raises(StorageError, match="has no history: its run had `history: false`"):
        open_run(tmp_path)
    with Recording(tmp_path):
        pass
    assert rows(open_run(tmp_path).steps(), "step", "acceptance_rate") == [(1, 0.5)]


def test_the_history_of_a_run_that_starts_afresh_is_set_aside(tmp_path):
    with Recording(tmp_path) as run:
        run.batch(KEPT)
    (tmp_path / "journal").unlink()
    with Recording(tmp_path):
        pass
    [old] = tmp_path.glob("history-until-*")
    assert (len(open_run(tmp_path).steps()), len(pd.read_parquet(old / "samples"))) == (0, 2)


def test_the_size_limit_thins_old_samples_and_keeps_every_step(tmp_path):
    limit, draw = 3_000_000, random.Random(0)
    group = {"tokens": 300, "text": lambda _: draw.randbytes(1500).hex()}
    for _ in range(2):
        with Recording(tmp_path, limit) as run:
            for _ in range(50):
                run.batch(WRONG | group, *[group] * 20)
                run.update()
                run.written()
                assert size_of(tmp_path) <= limit
    history = open_run(tmp_path)
    stages = [(len(each), len(each) > each["logprobs"].null_count) for each in map(history.samples, range(100))]
    assert [stage for stage, _ in itertools.groupby(stages)] == [(0, False), (6, False), (42, False), (42, True)]
    assert history.steps()["step"].to_pylist() == list(range(100))
    assert history.prompts()["visits"].to_pylist() == [100, 2000]
    with Recording(tmp_path, limit) as run:
        run.rewind(10)
        for _ in range(12):
            run.batch(*[group] * 20)
            run.written()
    assert [len(history.samples(step).filter(~pc.field("rewound"))) for step in range(10, 22)] == [40] * 12


def test_a_limit_holds_for_a_batch_that_never_fills(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "HELD_SECONDS", -1)
    with Recording(tmp_path, 500_000) as run:
        for _ in range(20):
            run.batch(WRONG | {"tokens": 10_000}, seal=False)
            run.written()
            assert size_of(tmp_path) <= 500_000
        run.batch(KEPT)
    assert len(fates(tmp_path)) == 21


def test_a_large_step_is_written_in_pieces_and_a_large_field_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_file, "ROW_GROUP_BYTES", 2**20)
    with Recording(tmp_path) as run:
        run.batch(*[{"tokens": 32_000}] * 8, {"metadata": {"tests": "x" * LARGE_FIELD_BYTES}})
    samples = open_run(tmp_path).samples(0)
    assert samples["text"].num_chunks > 4
    assert rows(samples, "response_tokens", "metadata") == [(32_000, "{}")] * 16 + [(3, None)] * 2


def test_a_message_may_hold_what_json_cannot(tmp_path):
    with Recording(tmp_path) as run:
        run.batch(
            {"messages": [{"role": "tool", "out": b"raw", "day": date(2026, 1, 2), "gap": {"x": math.nan, b"k": 1}}]}
        )
    shown = browse.group(HistoryFolder(tmp_path), browse.GroupQuery(step=0, group=0))
    expected = [{"role": "tool", "out": "b'raw'", "day": "2026-01-02", "gap": {"x": None}}]
    assert json.loads(msgspec.json.encode(shown))["samples"][0]["messages"] == expected


def test_a_full_disk_ends_the_run_with_its_cause(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = Recording(tmp_path)
    monkeypatch.setattr(sample_file, "publish", full)
    run.batch(KEPT)
    for wait in (run.written, run.recorder.wait_for_room, run.__exit__):
        with pytest.raises(StorageError, match="The disk is full"):
            wait()
    monkeypatch.undo()
    with Recording(tmp_path):
        pass
    assert fates(tmp_path) == [(0, 0, "delivered", False)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("format", "2", "format 2, from a newer release"), ("steps.parquet", "junk", "is damaged .* move it away")],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, message):
    with Recording(tmp_path) as run:
        run.batch(KEPT)
    (tmp_path / "history" / name).write_text(content)
    for attempt in (lambda: open_run(tmp_path).steps(), lambda: Recording(tmp_path)):
        with pytest.raises(StorageError, match=message):
            attempt()


def test_mistakes_in_a_call_are_named(tmp_path):
    with pytest.raises(StorageError, match="is not the run_dir of a run"):
        open_run(tmp_path)
    with Recording(tmp_path) as run:
        run.batch(KEPT)
    with pytest.raises(InvalidRequest, match="some of step, accepted"):
        open_run(tmp_path).samples(columns=["rewrad"])
    assert open_run(tmp_path).samples(columns=["rewound"]).to_pydict() == {"rewound": [False, False]}
    assert len(open_run(tmp_path).samples(7)) == 0


def test_previews_differ_whatever_the_prompts_share():
    rules, ending = "Think it through, step by step. " * 20, "\nPut the answer in a box."
    texts = [f"{rules}What is {n} + 1?{ending}" for n in (1, 2)] + [f"Sort {n}.{ending}" for n in (1, 2)]
    chats = [[{"role": "system", "content": rules}, {"role": "user", "content": f"Go {n}"}] for n in (1, 2)]
    for prompts in (texts, texts[:2], list(map(json.dumps, chats))):
        assert len({line[:60] for line in previews(set(prompts)).values()}) == len(prompts)
