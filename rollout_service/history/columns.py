"""The columns of a table of samples: the export's, and those that the history adds."""

import pyarrow as pa

SEQUENCE_COLUMNS = {
    "prompt_ids": pa.list_(pa.int32()),
    "response_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "renormalized_logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int32()),
    "loss_mask": pa.list_(pa.bool_()),
}
_TENSORS = pa.large_list(
    pa.struct({"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()})
)
_EXPORT_COLUMNS = {
    "step": pa.int64(),
    "accepted": pa.bool_(),
    "prompt": pa.string(),
    "answer": pa.string(),
    "metadata": pa.string(),
    "scores": pa.string(),
    "group_id": pa.int64(),
    "prompt_id": pa.string(),
    "source": pa.string(),
    "epoch": pa.int64(),
    "rejected_for": pa.string(),
    "text": pa.string(),
    "reward": pa.float64(),
    "advantage": pa.float64(),
    "finish_reason": pa.string(),
    "seed": pa.int64(),
    **SEQUENCE_COLUMNS,
    "tensors": _TENSORS,
    "per_token": _TENSORS,
    "messages": pa.large_string(),
    "earlier_sequences": pa.large_list(pa.struct(SEQUENCE_COLUMNS | {"per_token": _TENSORS})),
    "notes": pa.string(),
    "turn_spans": pa.list_(pa.list_(pa.int64())),
    "turn_rewards": pa.list_(pa.float64()),
    "turn_advantages": pa.list_(pa.float64()),
}
_HISTORY_COLUMNS = {
    "lineage": pa.int64(),
    "fate": pa.string(),
    "reason": pa.string(),
    "cause": pa.string(),
    "surplus": pa.bool_(),
    "sample": pa.int64(),
    "response_tokens": pa.int64(),
    "oldest_version": pa.int64(),
    "newest_version": pa.int64(),
}
EXPORT_SCHEMA = pa.schema(_EXPORT_COLUMNS, metadata={"rollout_service_format": "1"})
SAMPLE_SCHEMA = pa.schema(_EXPORT_COLUMNS | _HISTORY_COLUMNS)
# The large columns, which thinning removes first. `versions` is not among them, since it compresses to nothing.
TOKEN_COLUMNS = (
    *(name for name in SEQUENCE_COLUMNS if name != "versions"),
    "tensors",
    "per_token",
    "earlier_sequences",
)


def no_tokens(rows: int) -> dict[str, pa.Array]:
    return {name: pa.nulls(rows, SAMPLE_SCHEMA.field(name).type) for name in TOKEN_COLUMNS}


def with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    """Replaces a column with an array, or with one value for all rows."""
    field = table.field(name)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.repeat(pa.scalar(values, field.type), len(table))
    return table.set_column(table.schema.get_field_index(name), field, values)


def with_all_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Adds, as nulls, the schema's columns that a table of an earlier release lacks."""
    present = set(table.column_names)
    for index, field in enumerate(schema):
        if field.name not in present:
            table = table.add_column(index, field, pa.nulls(len(table), field.type))
    return table
