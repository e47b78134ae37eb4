"""A run with no trainer: each batch is printed, written as one Parquet file, and only then acknowledged."""

import itertools
import json
import math
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollout_service import wire
from rollout_service.cli.terminal import show_batch
from rollout_service.client.link import Link
from rollout_service.client.sync import Client
from rollout_service.disk import sync_path
from rollout_service.errors import ConfigError, PromptsExhausted, storage_errors
from rollout_service.protocol import PageQuery, token_from_environment
from rollout_service.records import RENORMALIZED, Group, Sample, Tensors, TokenSequence

_SEQUENCE_COLUMNS = {
    "prompt_ids": pa.list_(pa.int32()),
    "response_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "renormalized_logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int32()),
    "loss_mask": pa.list_(pa.bool_()),
}
_SAMPLE_COLUMNS = {
    "text": pa.string(),
    "reward": pa.float64(),
    "advantage": pa.float64(),
    "finish_reason": pa.string(),
    "seed": pa.int64(),
}
_GROUP_COLUMNS = {
    "group_id": pa.int64(),
    "prompt_id": pa.string(),
    "source": pa.string(),
    "epoch": pa.int64(),
    "rejected_for": pa.string(),
}
_OTHER_COLUMNS = {"step": pa.int64(), "accepted": pa.bool_()} | dict.fromkeys(
    ("prompt", "answer", "metadata", "scores"), pa.string()
)
_TENSOR = pa.struct(
    {"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()}
)
_COLUMNS = {
    **_OTHER_COLUMNS,
    **_GROUP_COLUMNS,
    **_SAMPLE_COLUMNS,
    **_SEQUENCE_COLUMNS,
    "tensors": pa.large_list(_TENSOR),
    "per_token": pa.large_list(_TENSOR),
    "messages": pa.large_string(),
    "earlier_sequences": pa.large_list(pa.struct(_SEQUENCE_COLUMNS | {"per_token": pa.large_list(_TENSOR)})),
}
SCHEMA = pa.schema(_COLUMNS, metadata={"rollout_service_format": "1"})


def consume(url: str, out: Path | None, with_rejected: bool) -> None:
    """Plays the trainer until the run's last batch."""
    link = Link(url, token_from_environment(), reconnect_seconds=60)
    client = Client(link)
    for step in itertools.count(client.status().next_step):
        try:
            batch = client.batch(step, timeout=math.inf)
        except PromptsExhausted:
            print(f"Done: the run's last batch was step {step - 1}." + (f" See {out}." if out else ""), flush=True)
            return
        if out:
            _write(out, step, batch.groups, _rejected_groups(link, step) if with_rejected else [])
        show_batch(batch, with_groups=not out)
        client.ack(step)


def refuse_to_overwrite(out: Path, run_dir: Path) -> None:
    """Only the run that wrote a folder's batches may add to them."""
    marker = out / ".run_dir"
    ours = os.path.relpath(run_dir, out)
    with storage_errors(out):
        resuming = marker.exists() and marker.read_text() == ours and (run_dir / "journal").exists()
        if any(out.glob("batch-*.parquet")) and not resuming:
            raise ConfigError(f"--out: {out} holds the batches of another run. Use an empty folder.")
        out.mkdir(parents=True, exist_ok=True)
        marker.write_text(ours)


def _rejected_groups(link: Link, step: int) -> list[Group]:
    groups: list[Group] = []
    while True:
        page = link.page(PageQuery(step, start=len(groups), rejected=True, compact=True), None)
        groups += map(wire.open_group, page.groups)
        if page.stats:
            return groups


def _write(out: Path, step: int, accepted: list[Group], rejected: list[Group]) -> None:
    rows = [row for group in accepted for row in _rows(group, step, accepted=True)]
    rows += [row for group in rejected for row in _rows(group, step, accepted=False)]
    draft = out / ".batch.new"
    with storage_errors(out):
        with draft.open("wb") as file:
            pq.write_table(pa.Table.from_pylist(rows, SCHEMA), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(out / f"batch-{step:06}.parquet")
        sync_path(out)


def _rows(group: Group, step: int, *, accepted: bool) -> list[dict[str, object]]:
    shared = {name: getattr(group, name) for name in _GROUP_COLUMNS} | {"step": step, "accepted": accepted}
    shared |= {name: _as_text(getattr(group, name)) for name in ("prompt", "answer", "metadata")}
    return [shared | _cells(sample) for sample in group.samples]


def _cells(sample: Sample) -> dict[str, object]:
    *earlier, last = map(_sequence_cells, sample.sequences)
    return {
        **{name: getattr(sample, name) for name in _SAMPLE_COLUMNS},
        **last,
        "scores": _as_text(sample.scores),
        "tensors": _arrays(sample.tensors),
        "messages": _as_text(sample.messages or None),
        "earlier_sequences": earlier,
    }


def _sequence_cells(sequence: TokenSequence) -> dict[str, object]:
    further = dict(sequence.per_token)
    cells = {name: getattr(sequence, name) for name in _SEQUENCE_COLUMNS if name != RENORMALIZED}
    return cells | {RENORMALIZED: further.pop(RENORMALIZED, None), "per_token": _arrays(further)}


def _arrays(arrays: Tensors) -> list[dict[str, object]]:
    return [
        {"name": name, "dtype": wire.dtype_name(array.dtype), "shape": array.shape, "data": array.tobytes()}
        for name, array in arrays.items()
    ]


def _as_text(value: object) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
