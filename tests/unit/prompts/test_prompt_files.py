import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service import ConfigError
from rollout_service.config.prompts import PromptsConfig
from rollout_service.prompts.table import load_table
from rollout_service.wire import decode_row

CLEAN = [("Bond, café?", "007"), ("Half of 1", "1/2"), ("Six times 7", "42")]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in CLEAN]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,answer\n"Bond, café?",007\nHalf of 1,1/2\nSix times 7,42\n'
SEMICOLONS = "prompt;answer\nBond, café?;007\nHalf of 1;1/2\nSix times 7;42\n"
MESSAGES = [{"role": "user", "content": "Hi"}]


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


VARIANTS = {
    "plain.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": "\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-be"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "pretty-rows.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "secretly-zipped.JSONL": gzip.compress(JSONL.encode("utf-16"), mtime=0),
    "squeezed.jsonl.zst": zstd(JSONL),
    "two-frames.csv.zst": zstd(CSV[:20]) + zstd(CSV[20:]),
    "numbers.jsonl": JSONL.replace('"42"', "42"),
    "floats.jsonl": JSONL.replace('"42"', "42.0"),
    "capitals.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "plain.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "excel.csv": ("sep=;\n" + SEMICOLONS + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "My prompts, exported\n\n" + CSV,
    "misleading-title.csv": "Prompt, answer pairs\n" + CSV,
    "one-word-title.csv": "Prompt\n" + SEMICOLONS,
    "padded-title.csv": "Prompt,,\nExported in May,,\n,,\n" + CSV.replace("\n", ",\n"),
    "long-title.csv": "Questions, prompt, and more\n" + CSV,
    "padded-cells.csv": SEMICOLONS.replace(";", " ; "),
    "headers.csv": CSV.replace("prompt,answer", " PROMPT , Answer "),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(read, name):
    assert [(row.prompt, row.answer, row.metadata) for row in read(name, VARIANTS[name])] == [
        (*row, {}) for row in CLEAN
    ]


ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "mark"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "text"), [("p.jsonl", JSONL), ("p.csv", CSV)], ids=["jsonl", "csv"])
def test_each_unicode_encoding(read, name, text, encoding, mark):
    assert [(row.prompt, row.answer) for row in read(name, (mark + text).encode(encoding))] == CLEAN


@pytest.mark.parametrize("prompt", ["a", "ab", "abc", "abcd", "é", "中", "😀", "一个问题", "Привет", "a中"])
def test_very_short_files_and_text_that_is_not_latin(read, prompt):
    marked = [f"\ufeff{prompt}".encode(encoding) for encoding in ENCODINGS]
    for content in [prompt.encode(), *marked]:
        assert [row.prompt for row in read("p.txt", content, needs_answer=False)] == [prompt]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_with_only_a_mark_has_no_prompts(read, encoding):
    with pytest.raises(ConfigError, match="has no prompts"):
        read("p.txt", "\ufeff".encode(encoding))


BROKEN = {
    "no-bytes.jsonl": (b"", "has no prompts"),
    "empty.jsonl": ("\n", "has no prompts"),
    "header-only.csv": ("prompt,answer\n", "has no prompts"),
    "cut.jsonl": (JSONL[:-5], "line 3: not valid JSON"),
    "other-field.jsonl": (
        JSONL.replace('"prompt"', '"question"'),
        "line 1: .*only 'question', 'answer'. Check prompt_field",
    ),
    "no-answer.jsonl": (JSONL + '{"prompt": "x"}', "line 4: there is no field 'answer'"),
    "ambiguous.jsonl": ('{"Prompt": "a", "PROMPT": "b", "answer": 1}', "both 'Prompt' and 'PROMPT'"),
    "latin.csv": (CSV.encode("cp1252"), "line 2: not Unicode text.*`encoding: cp1252`"),
    "unquoted.csv": (CSV.replace('"', ""), "line 2: has 3 cells where the header has 2"),
    "open-quote.csv": (CSV + '"never closed,1\nnext,2\n', "line 5: badly quoted"),
    "no-header.csv": ("a,1\nb,2\n", "no header with a column 'prompt'"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "Cannot read"),
    "cut.jsonl.zst": (zstd(JSONL)[:-20], "Cannot read"),
    "unmarked.csv": ("Я,prompt\n1,2\n".encode("utf-16-le"), "no byte-order mark"),
    "deep.jsonl": ('{"prompt": "x", "answer": ' + "[" * 80 + "]" * 80 + "}", "line 1: is nested more than 64 deep"),
    "deeper.jsonl": (JSONL + '{"prompt": ' + "[" * 10**5 + "}", "line 4: nested too deeply"),
    "huge.jsonl": (JSONL + "x" * 2**25, "line 4: a row may have at most 16 MiB"),
    "surrogate.jsonl": ('{"prompt": "\\ud800", "answer": 1}', "surrogate"),
    "fake.parquet": ("prompt", "not a readable Parquet file"),
    "sheet.xlsx": (b"PK\x03\x04", "Save the prompts as CSV"),
    "missing.csv": (None, "No such file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_refusals_name_the_file_the_row_and_the_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(ConfigError, match=message) as raised:
        read(name, content)
    assert name in str(raised.value)


def test_filled_settings_count_towards_a_rows_limit(read):
    with pytest.raises(ConfigError, match="line 1: a row may have at most 16 MiB"):
        read("p.txt", "x" * 2**20, needs_answer=False, assistant_prefix="{prompt}" * 16)


def test_verls_schema(read, tmp_path):
    record = {"prompt": MESSAGES, "data_source": "gsm", "reward_model": {"ground_truth": "18"}}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "verl.parquet")
    [row] = read("verl.parquet", answer_field="reward_model.ground_truth")
    assert read("verl.parquet") == [row]
    assert (row.prompt, row.answer, row.metadata["data_source"]) == (MESSAGES, "18", "gsm")


def test_slimes_schema(read):
    [row] = read(
        "slime.jsonl", json.dumps({"prompt": MESSAGES, "label": 3, "metadata": {"level": 2}}), answer_field="label"
    )
    assert (row.prompt, row.answer, row.metadata) == (MESSAGES, "3", {"level": 2})


@pytest.mark.parametrize("stored", [json.dumps(MESSAGES), repr(MESSAGES)])
def test_messages_stored_as_text(read, stored):
    assert read("text.jsonl", json.dumps({"prompt": stored, "answer": 1}))[0].prompt == MESSAGES


def test_plain_lines(read):
    assert [row.prompt for row in read("lines.txt", "one\n\n[1, 2] sorted?\n", needs_answer=False)] == [
        "one",
        "[1, 2] sorted?",
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{prompt} ({info.unit})", "Q {x} (cm)"),
        (r"{prompt} Use \boxed{}.", r"Q {x} Use \boxed{}."),
        (r"{prompt} Use \boxed{{}}.", r"Q {x} Use \boxed{}."),
        (r"{prompt} Use \boxed{answer}.", r"Q {x} Use \boxed{answer}."),
        ("In {info.unit}?", "In cm?"),
        ('{prompt} As {"a": {"b": 1}}', 'Q {x} As {"a": {"b": 1}}'),
        ('{prompt} As {"a": {"b": 1}}, in {{}}', 'Q {x} As {"a": {"b": 1}}, in {}'),
        ('{prompt} As {{"a": {{"b": 1}}}}', 'Q {x} As {"a": {"b": 1}}'),
        ('{{{prompt}}} As {"a": {"unit": {info.unit}}}', '{Q {x}} As {"a": {"unit": cm}}'),
        (r"{prompt} \boxed{\sqrt{2}} in \boxed{{}}", r"Q {x} \boxed{\sqrt{2}} in \boxed{}"),
    ],
)
def test_templates(read, template, expected):
    record = {"prompt": "Q {x}", "answer": 5, "info": {"unit": "cm"}}
    assert read("t.jsonl", json.dumps(record), template=template)[0].prompt == expected


@pytest.mark.parametrize("template", ["Solve: {}", "Solve: {{ prompt }}"])
def test_a_template_that_would_make_all_prompts_the_same_is_refused(read, template):
    with pytest.raises(ConfigError, match="names no field"):
        read("t.jsonl", JSONL, template=template)


def test_quotes_in_an_unquoted_tsv_do_not_join_rows(read):
    rows = read("q.tsv", 'prompt\tanswer\n"Hi, he said\t1\nShe is 5 foot 3"\t2\n')
    assert [row.prompt for row in rows] == ['"Hi, he said', 'She is 5 foot 3"']


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL], ids=["minimal", "all"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("step", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("field", "other"), [("prompt", "id"), ("prompt", "Size, in cm"), ("prompt.text", "a; b, c|d")]
)
def test_any_table_that_a_spreadsheet_writes_reads_the_same(read, field, other, step, delimiter, quoting):
    prompts = ["Name a, b, c", "P(A|B); it's 'rare'", 'Say "hi", twice', "def f(a, b):\n\treturn a; b"]
    text = io.StringIO()
    table = [[field, other], *([prompt, "2,5"] for prompt in prompts)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(cells[::step] for cells in table)
    rows = read("p.csv", text.getvalue().encode("utf-8-sig"), needs_answer=False, prompt_field=field)
    assert [(row.prompt, row.metadata) for row in rows] == [(prompt, {other: "2,5"}) for prompt in prompts]


def test_blank_rows_are_named_and_do_not_refuse_the_file(tmp_path):
    (tmp_path / "gaps.csv").write_text(CSV + "No answer,\n,5\n")
    table = load_table([PromptsConfig(path=tmp_path / "gaps.csv")], lambda _: True, tmp_path)
    assert table.blanks == {3: "its answer is empty (line 5)", 4: "its prompt is empty (line 6)"}


def test_duplicates_are_counted_and_kept(tmp_path):
    (tmp_path / "twice.jsonl").write_text(JSONL * 2)
    table = load_table([PromptsConfig(path=tmp_path / "twice.jsonl")], lambda _: True, tmp_path)
    assert (len(table), table.duplicates, table.name(3)) == (6, 3, "twice:4")


@pytest.mark.parametrize("task", ["arithmetic", "letter_counting"])
def test_generated_tasks_have_right_answers_and_separate_splits(task, tmp_path):
    tables = [
        load_table([PromptsConfig(task=task, split=split)], lambda _: True, tmp_path) for split in ("train", "test")
    ]
    train, test = ({row.prompt: row.answer for row in map(decode_row, map(t.row, range(len(t))))} for t in tables)
    assert len(test) > 50
    assert not train.keys() & test.keys()
    for prompt, answer in train.items():
        quoted = prompt.split('"')
        words = prompt.rstrip("?").split()
        assert int(answer) == (quoted[3].count(quoted[1]) if len(quoted) > 1 else int(words[2]) + int(words[4]))


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("id,text,Sub Topic\nq1,Add,sums\nq3,Summarize,text\nq4,Sort,lists\n", ["Add", "Summarize", "Sort"]),
        ("id, text, Sub Topic\nq3,Summarize,text\nq4,Sort,lists\n", ["Summarize", "Sort"]),
        ("Text,Word Class\ntext,noun\nrun,verb\n", ["text", "run"]),
        ("id, text, topic\nq,text,a\nr,Sum,b\n", ["text", "Sum"]),
        ("id, text, Sub Topic\nq3,text,a\nq4,Sum,b\n", ["text", "Sum"]),
        ("Text,set v2,\nid,text,answer\n1,x,2\n", ["x"]),
        ("column,meaning\ntext,the question\nanswer,gold\n\nid,text,answer\n1,x,2\n", ["x"]),
        (",text\n0,text\n1,more\n", ["text", "more"]),
        ("text\nfirst\ntext|html\nlast\n", ["first", "text|html", "last"]),
        ('id,text\n1,"a;text;b"\n2,c\n', ["a;text;b", "c"]),
        ("My set\n\nid,text,Sub Topic\nq3,Summarize,text\nq4,Sort,lists\n", ["Summarize", "Sort"]),
    ],
)
def test_a_row_that_holds_the_fields_name_is_not_the_header(read, text, prompts):
    assert [row.prompt for row in read("p.csv", text, needs_answer=False, prompt_field="text")] == prompts


@pytest.mark.parametrize(("name", "delimiter"), [("p.csv", ","), ("p.csv", ";"), ("p.tsv", "\t")])
def test_a_quoted_cell_keeps_its_white_space(read, name, delimiter):
    text = 'prompt|answer\r\n"    if x == ""a"":\r\n        "| 7 \r\n  bare  |" 8"\r\n'.replace("|", delimiter)
    assert [(row.prompt, row.answer) for row in read(name, text)] == [
        ('    if x == "a":\n        ', "7"),
        ("bare", " 8"),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl", "pretty.json"])
def test_a_named_encoding(read, name, encoding):
    content = VARIANTS[name].replace("\\u00e9", "é").encode(encoding)
    assert [(row.prompt, row.answer) for row in read(name, content, encoding=encoding)] == CLEAN


@pytest.mark.parametrize(("encoding", "line"), [("ascii", 2), ("utf-16", 1)])
def test_a_wrong_encoding_is_named(read, encoding, line):
    with pytest.raises(ConfigError, match=f"line {line}: not {encoding} text. Check `encoding`"):
        read("p.csv", CSV, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["Привет", "Привет мир\nЖди\n", "你好\n世界\n", "一个问题", "一加一\n最大\n", "“Hi”\n"]
)
def test_unmarked_utf16_that_begins_outside_ascii_needs_its_encoding(read, text, encoding):
    with pytest.raises(ConfigError, match="`encoding`"):
        read("p.txt", text.encode(encoding), needs_answer=False)
    assert [row.prompt for row in read("p.txt", needs_answer=False, encoding=encoding)] == text.splitlines()


SHAREGPT = [{"from": "system", "value": "Be brief"}, {"from": "human", "value": "Hi"}]
VALUE_FIRST = [dict(reversed(message.items())) for message in SHAREGPT]


@pytest.mark.parametrize("stored", [SHAREGPT, json.dumps(SHAREGPT), repr(SHAREGPT), json.dumps(VALUE_FIRST)])
def test_sharegpts_messages(read, stored):
    [row] = read("s.jsonl", json.dumps({"prompt": stored}), needs_answer=False, template="{prompt}!")
    assert row.prompt == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi!"}]


@pytest.mark.parametrize(
    ("stored", "message"),
    [([{"from": "narrator", "value": "Hi"}], "is from 'narrator'"), (json.dumps(SHAREGPT)[:-5], "not valid JSON")],
)
def test_broken_sharegpt_messages_are_refused(read, stored, message):
    with pytest.raises(ConfigError, match=message):
        read("s.jsonl", json.dumps({"prompt": stored}), needs_answer=False)


@pytest.mark.parametrize("text", ['[{"from": "Ann", "value": 3}]', '[{"value": 2}, {"value": 1}] Sort these.'])
def test_other_json_in_a_prompt_stays_text(read, text):
    assert read("s.jsonl", json.dumps({"prompt": text}), needs_answer=False)[0].prompt == text


def test_text_parts_are_kept_apart(read):
    parts = [{"type": "text", "text": text} for text in ("Solve for x", "2x=4", " please")]
    [row] = read("s.jsonl", json.dumps({"prompt": [{"role": "user", "content": parts}]}), needs_answer=False)
    assert row.prompt == [{"role": "user", "content": "Solve for x\n2x=4 please"}]
