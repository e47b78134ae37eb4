"""Oversized prompt files are refused before their rows are parsed, and large ones are read as small ones are."""

import json
import os
import random

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service import ConfigError
from rollout_service.prompts import json_files, parquet_files, sizes, table, uploads
from rollout_service.prompts.sizes import Allowance, measure_text
from rollout_service.prompts.text_files import TextFile

TOO_LONG = "a row may have at most 16 MiB"


def packed(head, unit, times):
    return pa.compress(head + unit * times, "zstd", asbytes=True)


@pytest.fixture
def unparsed(monkeypatch):
    monkeypatch.setattr(table, "to_row", lambda *_, **__: pytest.fail("a row was parsed"))


@pytest.mark.parametrize(
    ("name", "head", "unit"),
    [
        ("a.json", b"[", b"{},"),
        ("a.json", b'{"data": [', b'{"prompt":"a"},'),
        ("a.json", b"", b"{\n}\n"),
        ("a.jsonl", b"", b"{}\n"),
        ("a.jsonl", b"", b"\n"),
        ("a.txt", b"", b"a\r"),
        ("a.csv", b"prompt\n", b'"a"\n'),
        ("a.tsv", b"prompt\tanswer\n", b"a\tb\n"),
    ],
)
def test_a_small_file_of_millions_of_rows(read, unparsed, name, head, unit):
    with pytest.raises(ConfigError, match="over 2,000,000 rows, and over 10 for each of its bytes"):
        read(f"{name}.zst", packed(head, unit, 3_000_000))


def test_the_rows_of_all_shards_count_together_unless_there_is_a_limit(read, tmp_path):
    (tmp_path / "set").mkdir()
    for shard in range(11):
        (tmp_path / f"set/{shard}.txt.zst").write_bytes(packed(b"", b"a\n", 1_900_000))
    with pytest.raises(ConfigError, match=r"10\.txt\.zst: a set may have at most 20,000,000 rows"):
        read("set", needs_answer=False)
    assert len(read("set", needs_answer=False, limit=5)) == 5


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.jsonl", b'{"prompt": "a', 1),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "a', 2),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "a', 3),
        ("a.csv", b"prompt\nabc", 2),
        ("a.txt", b"abcd\xe9", 1),
    ],
)
def test_a_line_of_4_gigabytes(read, unparsed, tmp_path, name, head, line):
    (tmp_path / name).write_bytes(head)
    os.truncate(tmp_path / name, 2**32)
    with pytest.raises(ConfigError, match=f"line {line}: {TOO_LONG}"):
        read(name)


def test_other_shapes_without_end(read, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(ConfigError, match="a pipe or a device"):
        read("pipe.jsonl")
    with pytest.raises(ConfigError, match=TOO_LONG):
        read("cells.csv.zst", packed(b"prompt\n", b'"' + b"a" * 999 + b'\n",', 20_000))
    with pytest.raises(ConfigError, match="a header may have at most 64 KiB"):
        read("wide.csv", "prompt," + ",".join(map(str, range(20_000))))
    monkeypatch.setattr(table, "MAX_BLANK_ROWS", 100)
    with pytest.raises(ConfigError, match="101 of its first 101 rows have no prompt"):
        read("blank.jsonl", '{"prompt": ""}\n' * 200)
    assert read("half.jsonl", '{"prompt": "a", "answer": ""}\n{"prompt": "a", "answer": "b"}\n' * 200)[-1].answer == "b"
    monkeypatch.setattr(sizes, "LARGE_BYTES", 2**20)
    with pytest.raises(ConfigError, match="over 200 times its own size"):
        read("long.txt.zst", packed(b"", b"a" * 9999 + b"\n", 500))


def test_parquet_is_measured_by_its_footer(read, unparsed, tmp_path, monkeypatch):
    def refusal(**columns):
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", compression="zstd", store_schema=False)
        with pytest.raises(ConfigError) as raised:
            read("a.parquet")
        return str(raised.value)

    def repeated(text, rows):
        return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [text])

    assert "over 2,000,000 rows" in refusal(prompt=repeated("a", 3_000_000))
    assert TOO_LONG in refusal(prompt=["a"], zeros=pa.ListArray.from_arrays([0, 10**7], np.zeros(10**7, np.int8)))
    monkeypatch.setattr(sizes, "LARGE_BYTES", 2**24)
    assert "over 1000 times its own size" in refusal(prompt=repeated("a" * 2**22, 5000))
    assert "over 1000 times its own size" in refusal(prompt=["a"] * 99 + ["a" * 2**25])


def test_an_upload_has_at_most_a_million_rows(tmp_path):
    upload = tmp_path / "upload"
    upload.write_bytes(msgspec.msgpack.encode([{}] * 1_000_001))
    with pytest.raises(ConfigError, match="at most 1,000,000 rows"):
        next(uploads._read_dicts(upload))
    upload.write_bytes(packed(b"", b"a\n", 1_000_001))
    with pytest.raises(ConfigError, match=r"^mine\.txt: one call may add at most 1,000,000 rows"):
        next(uploads._read_file(upload, "mine.txt", table.PromptsConfig(path=upload)))


def random_rows(seed):
    draw = random.Random(seed)

    def text():
        return "q" + "".join(draw.choices('"\\,[]{}\n é😀', k=draw.randrange(12)))

    return [{"prompt": text(), "answer": str(row), "more": [text(), {text(): [1.5, None]}]} for row in range(60)]


SHAPES = {
    "list": lambda rows: json.dumps(rows),
    "indented": lambda rows: "\ufeff" + json.dumps(rows, indent=1, ensure_ascii=False),
    "wrapped": lambda rows: json.dumps({"tags": [1], "data": rows, "size": 60}),
    "one_after_another": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
}


@pytest.fixture
def short_rows(monkeypatch):
    """Makes a document of some kilobytes a large one."""
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 400)
    monkeypatch.setattr(json_files, "_AHEAD", 401)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_a_large_document_is_read_and_counted_piece_by_piece(read, short_rows, monkeypatch, tmp_path, shape, seed):
    monkeypatch.setattr(sizes, "_CHUNK_CHARACTERS", 37 + seed)
    rows = random_rows(seed)
    found = read("a.json", SHAPES[shape](rows))
    assert [{"prompt": row.prompt, "answer": row.answer, **row.metadata} for row in found] == rows
    measure_text(TextFile(tmp_path / "a.json", None), "document", allowance := Allowance(rows=100))
    assert 38 <= allowance.rows <= 40


def test_the_faults_of_a_large_document_are_named(read, short_rows):
    rows = random_rows(0)
    broken = json.dumps(rows, indent=1).replace('"answer": "50"', '"answer": nil')
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(broken)
    for content, cause in [
        (broken, rf"line {expected.value.lineno}: not valid JSON: Expecting value \(column {expected.value.colno}\)"),
        (json.dumps(rows)[:-1], "not valid JSON"),
        (json.dumps(rows) + "[]", "Extra data"),
        (json.dumps([*rows, {"prompt": "a" * 2000}, *rows]), TOO_LONG),
        (json.dumps({"test": rows, "train": rows}), "both 'test' and 'train' hold rows"),
        (json.dumps({"data": [{"question": "a"}] * 99}), "they have no field 'prompt'"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read("a.json", content)


def test_line_breaks_within_cells_are_not_counted_as_rows(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\n" + '"a\n""b""\nc"\n' * 9)
    measure_text(TextFile(tmp_path / "a.csv", None), "table", allowance := Allowance(rows=10))
    assert allowance.rows == 0


@pytest.mark.parametrize("name", ["part-00001", "a.jsonl.1", "a.jsonl.ab", "b.jl", "b.pkl"])
def test_a_shard_with_another_name_is_not_left_out(read, tmp_path, name):
    (tmp_path / "set").mkdir()
    for each in ("a.jsonl", name):
        (tmp_path / "set" / each).write_text('{"prompt": "a", "answer": "b"}')
    with pytest.raises(ConfigError, match=f"cannot read {name}"):
        read("set")


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip"])
def test_a_giant_cell_among_small_rows_is_refused_by_its_page(
    read, tmp_path, monkeypatch, compression, dictionary, version
):
    def write(cell):
        prompts = [f"{'a' * 200}{row}" for row in range(20_000)]
        rows = pa.table({"prompt": [*prompts, cell]})
        options = {"data_page_size": 2**16, "data_page_version": version, "write_page_checksum": True}
        pq.write_table(rows, tmp_path / "a.parquet", compression=compression, use_dictionary=dictionary, **options)

    monkeypatch.setattr(parquet_files, "LARGE_PAGE_BYTES", 2**21)
    write(random.Random(0).randbytes(2**21).hex())
    assert sum(1 for _ in parquet_files.read_rows(tmp_path / "a.parquet", None)) == 20_001
    write("a" * 2**23)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("a page was unpacked"))
    with pytest.raises(ConfigError, match="a page of the column 'prompt' unpacks to 8 MiB"):
        read("a.parquet", needs_answer=False)


def test_a_giant_row_is_named_before_python_copies_it(read, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "_MAX_MEAN_ROW_BYTES", 2**20)
    prompts = [[{"role": "user", "content": text}] for text in [*["a"] * 1500, "a" * 2**21, "a"]]
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match=f"row 1501: {TOO_LONG}"):
        read("a.parquet", needs_answer=False)
    assert len(read("a.parquet", needs_answer=False, limit=1400)) == 1400
