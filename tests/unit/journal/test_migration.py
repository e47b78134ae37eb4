"""A journal of the first release holds a fingerprint of the rows as that release read them."""

import csv
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service import ConfigError
from rollout_service.config.prompts import PromptsConfig
from rollout_service.journal.identity import check_same_run
from rollout_service.journal.migration import migrated
from rollout_service.prompts.table import load_table

PARTS = [{"role": "user", "content": [{"text": "a"}, {"text": "b"}]}]
SHAREGPT = '[{"from": "human", "value": "q"}]'
# The file, its settings, and the prompt, answer and metadata that were then made of it.
MISREAD = {
    "quoted.csv": ('prompt,answer\n"  q",1\n', {}, ("q", "1", {})),
    "parts.jsonl": (json.dumps({"prompt": PARTS}), {}, ([{"role": "user", "content": "ab"}], None, {})),
    "sharegpt.jsonl": (json.dumps({"prompt": SHAREGPT}), {}, (SHAREGPT, None, {})),
    "braces.txt": ("q", {"template": '{prompt} {"a": {"b": 1}} {{}}'}, ('q {"a": {"b": 1} {}', None, {})),
    "fraction.jsonl": (
        json.dumps({"prompt": [{"role": "user", "content": "q"}], "b": 2}),
        {"template": r"{prompt} \frac{1}{b}"},
        ([{"role": "user", "content": r"q \frac{1}2"}], None, {"b": 2}),
    ),
    "values.parquet": (
        pa.table({"prompt": ["q"], "answer": pa.array([0.1], pa.float32()), "more": [{"a": b"42", "b": None}]}),
        {},
        ("q", "0.10000000149011612", {"more": {"a": "NDI=", "b": None}}),
    ),
    "bytes.parquet": (pa.table({"prompt": ["q"], "answer": [b"42"]}), {}, ("q", "NDI=", {})),
    "zero.parquet": (pa.table({"prompt": ["q"], "answer": pa.array([0], pa.decimal128(9, 8))}), {}, ("q", "0E-8", {})),
}


def resume(path, settings, stored_row, **later_settings):
    row = json.dumps(dict(zip(("prompt", "answer", "metadata"), stored_row, strict=True)), separators=(",", ":"))
    stored = hashlib.sha256(row.encode()).hexdigest()[:16]
    table = load_table([PromptsConfig(path=path, **settings)], lambda _: False, path.parent)
    given = {"prompts": table.fingerprint}
    check_same_run(migrated({"prompts": stored} | later_settings, given, table.sources), given, path.parent)
    return stored == table.fingerprint


@pytest.mark.parametrize("name", MISREAD)
def test_its_run_resumes_on_the_same_file_and_on_no_other(tmp_path, name):
    content, settings, stored_row = MISREAD[name]
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        pq.write_table(content, tmp_path / name)
    assert not resume(tmp_path / name, settings, stored_row)
    with pytest.raises(ConfigError, match=r"prompts \(its content differs"):
        resume(tmp_path / name, settings, ("another", *stored_row[1:]))


def test_filled_settings_are_no_part_of_the_fingerprint(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,head\nq,h\n")
    assert resume(tmp_path / "p.csv", {"assistant_prefix": "{head}"}, ("q", None, {"head": "h"}))


def test_a_run_whose_rows_have_shifted_is_refused(tmp_path):
    (tmp_path / "p.csv").write_text("id,text,Sub Topic\nq3,Summarize,text\nq4,Sort,lists\n")
    with pytest.raises(ConfigError, match="an earlier release read other rows from it"):
        resume(tmp_path / "p.csv", {"prompt_field": "text"}, ("lists", None, {"q3": "q4", "Summarize": "Sort"}))


def test_a_later_releases_run_is_not_compared_with_misread_rows(tmp_path):
    content, settings, stored_row = MISREAD["quoted.csv"]
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(ConfigError, match="its content differs"):
        resume(tmp_path / "p.csv", settings, stored_row, **{"sampling.routed_experts": False, "teachers": None})


@pytest.mark.parametrize(
    ("content", "fingerprint"),  # as both releases took it, of three rows
    [
        ('id\tprompt\n1\t"def f():\n\treturn 1"\n2\tplain\n', "697cf0c3dbb9ab8a"),
        ('"id"\t"prompt"\n"2"\t"def f():\n\treturn ""a"", 1 "\n"2"\t"plain"\n', "cf8ce4971f3fdc19"),
    ],
)
def test_a_run_on_rows_that_were_split_at_an_indent_is_refused_until_they_are_saved_that_way(
    tmp_path, content, fingerprint
):
    stored = {"prompts": fingerprint}
    (tmp_path / "p.tsv").write_text(content)
    with (tmp_path / "p.tsv").open() as old, (tmp_path / "p.csv").open("w") as new:
        header = next(csv.reader(old, delimiter="\t"))
        csv.writer(new).writerows([header, *([cell.strip() for cell in line.split("\t")] for line in old)])
    tsv, saved = (load_table([PromptsConfig(path=tmp_path / n)], lambda _: False, tmp_path) for n in ("p.tsv", "p.csv"))
    given = {"prompts": tsv.fingerprint}
    with pytest.raises(ConfigError, match="an earlier release read other rows from it"):
        check_same_run(migrated(stored, given, tsv.sources), given, tmp_path)
    assert (len(tsv), len(saved), saved.fingerprint) == (2, 3, fingerprint)
