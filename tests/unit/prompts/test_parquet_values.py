from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_service import ConfigError
from rollout_service.config.prompts import PromptsConfig
from rollout_service.prompts.table import load_table


@pytest.fixture
def read_columns(read, tmp_path):
    def read_columns(columns, **settings):
        pq.write_table(
            pa.table({"prompt": ["q"] * len(next(iter(columns.values())))} | columns), tmp_path / "p.parquet"
        )
        return read("p.parquet", needs_answer=False, **settings)

    return read_columns


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array(np.array([0.1], np.float16)), "0.1"),
        (pa.array([0.10000000149011612]), "0.10000000149011612"),
        (pa.array([2.0**30], pa.float32()), "1073741824"),
        (pa.array([2.5e12], pa.float32()), "2500000000000"),
        (pa.array([b"42"]), "42"),
        (pa.array([b"42"], pa.large_binary()), "42"),
        (pa.array([b"42"], pa.binary(2)), "42"),
        (pa.array([b"42"]).dictionary_encode(), "42"),
        (pa.array([Decimal(100)], pa.decimal128(20, 10)), "100"),
        (pa.array([Decimal("0.0000001")], pa.decimal128(20, 10)), "0.0000001"),
        (pa.array([[[0.1, None]]], pa.large_list(pa.list_(pa.float32()))), [[0.1, None]]),
        (pa.array([{"x": 0.3, "y": None}], pa.struct({"x": pa.float32(), "y": pa.string()})), {"x": 0.3}),
        (pa.array([[(b"x", 0.3)]], pa.map_(pa.binary(), pa.float32())), {"x": 0.3}),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_an_answer_is_what_its_author_wrote(read_columns, column, answer):
    assert read_columns({"answer": column})[0].answer == answer


def test_structs_lose_the_fields_of_other_rows(read_columns):
    def columns(name):
        call = {"function": {"name": "f", "arguments": {name: 1}}}
        return {
            "prompt": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
            "tools": [{"name": "f", "parameters": {"properties": {name: {"type": "integer"}}}}],
            "answer": {name: 1},
            "metadata": {name: "m"},
        }

    written = [columns("city"), columns("day")]
    rows = read_columns({key: [each[key] for each in written] for key in written[0]})
    for row, each in zip(rows, written, strict=True):
        assert (row.prompt, row.answer) == (each["prompt"], each["answer"])
        assert row.metadata == {"tools": each["tools"]} | each["metadata"]


def test_a_null_in_a_struct_is_an_empty_value_and_not_a_missing_field(tmp_path):
    fields = [{"ground_truth": "1", "hint": None}, {"ground_truth": None, "hint": "h"}]
    pq.write_table(pa.table({"prompt": ["a", "b"], "reward_model": fields}), tmp_path / "p.parquet")
    source = PromptsConfig(path=tmp_path / "p.parquet", template="{prompt}{reward_model.hint}")
    assert load_table([source], lambda _: True, tmp_path).blanks == {1: "its answer is empty (row 2)"}


def test_bytes_that_are_not_text(read_columns):
    [row] = read_columns({"prompt": ["é".encode()], "image": [b"\x89PNG"]})
    assert (row.prompt, row.metadata) == ("é", {"image": "iVBORw=="})
    with pytest.raises(ConfigError, match=r"row 1: holds bytes that are not text.*`encoding`"):
        read_columns({"answer": [b"caf\xe9"]})
    assert read_columns({"answer": [b"caf\xe9"]}, encoding="cp1252")[0].answer == "café"
