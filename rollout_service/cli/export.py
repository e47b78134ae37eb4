"""A run with no trainer: each batch is printed, written as one Parquet file, and only then acknowledged."""

import itertools
import math
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollout_service.cli.terminal import show_batch
from rollout_service.client.link import Link
from rollout_service.client.sync import Client
from rollout_service.disk import replacing
from rollout_service.errors import ConfigError, PromptsExhausted, storage_errors
from rollout_service.history.sample_table import export_table
from rollout_service.protocol import PageQuery, token_from_environment
from rollout_service.wire import StoredGroup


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
            rejected = _stored_groups(link, step, rejected=True) if with_rejected else []
            _write(out, step, _stored_groups(link, step, rejected=False), rejected)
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


def _stored_groups(link: Link, step: int, *, rejected: bool) -> list[StoredGroup]:
    groups: list[StoredGroup] = []
    while True:
        page = link.page(PageQuery(step, start=len(groups), rejected=rejected, compact=True), None)
        groups += page.groups
        if page.stats:
            return groups


def _write(out: Path, step: int, accepted: list[StoredGroup], rejected: list[StoredGroup]) -> None:
    tables = [export_table(group, step, accepted=True) for group in accepted]
    tables += [export_table(group, step, accepted=False) for group in rejected]
    with storage_errors(out), replacing(out / f"batch-{step:06}.parquet") as draft:
        pq.write_table(pa.concat_tables(tables), draft)
