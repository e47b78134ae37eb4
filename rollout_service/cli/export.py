"""A run with no trainer: each batch is printed, written as one Parquet file, and only then acknowledged."""

import itertools
import math
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollout_service import wire
from rollout_service.cli.terminal import SHOWN_GROUPS, show_batch, show_group
from rollout_service.client.link import Link
from rollout_service.client.rows import open_group
from rollout_service.client.sync import Client
from rollout_service.disk import replacing
from rollout_service.errors import ConfigError, PromptsExhausted, printable, storage_errors
from rollout_service.history.sample_table import export_table
from rollout_service.protocol import Page, PageQuery
from rollout_service.wire import StoredGroup

NAMED_FAILURES = 20
_IMAGES = pa.field("images", pa.list_(pa.list_(pa.string())))


def consume(url: str, out: Path | None, *, with_rejected: bool, last_step: float) -> None:
    """Plays the trainer until the run's last batch, which `--batches` may have set."""
    link = Link(url, None, reconnect_seconds=60)
    client = Client(link)
    failed: list[str] = []
    status = client.status()
    for step in itertools.count(status.next_step):
        accepted, last = _batch(link, step)
        # Groups that were dropped after the last batch are surplus, unless the prompts have run out.
        dropped = _dropped(link, step) if step <= last_step else []
        failed += [group.prompt_id for group in dropped if _has_failed(group)]
        if out:
            _write(out, step, accepted, dropped if with_rejected else [])
        if not last.stats:
            break
        show_batch(step, len(accepted), last.stats, last.metrics)
        if not out:
            for group in accepted[:SHOWN_GROUPS]:
                show_group(open_group(group, link.row))
        client.ack(step)
    ending = f"Done: the run's last batch was step {step - 1}." + (f" See {out}." if out else "")
    ending += _of_failures(failed, since=status.next_step if status.groups["delivered"] else None)
    print(printable(ending), flush=True)


def refuse_to_overwrite(out: Path, run_dir: Path) -> None:
    """Raises `ConfigError` if `out` holds another run's batches, and otherwise marks it as this run's."""
    marker = out / ".run_dir"
    ours = os.path.relpath(run_dir, out)
    with storage_errors(out):
        resuming = marker.exists() and marker.read_text() == ours and (run_dir / "journal").exists()
        if any(out.glob("batch-*.parquet")) and not resuming:
            raise ConfigError(f"--out: {out} holds the batches of another run. Use an empty folder.")
        out.mkdir(parents=True, exist_ok=True)
        marker.write_text(ours)


def _batch(link: Link, step: int) -> tuple[list[StoredGroup], Page]:
    """Waits for a batch's groups and its last page. After the run's last batch, there are no groups and no stats."""
    groups: list[StoredGroup] = []
    while True:
        try:
            page = link.page(PageQuery(step, start=len(groups), whole=True, compact=True), None)
        except PromptsExhausted:
            return [], Page(lineage=0)
        groups += page.groups
        if page.stats:
            return groups, page


def _dropped(link: Link, step: int) -> list[StoredGroup]:
    groups: list[StoredGroup] = []
    while more := link.page(PageQuery(step, start=len(groups), rejected=True, compact=True), None).groups:
        groups += more
    return groups


def _has_failed(group: StoredGroup) -> bool:
    """Returns whether a dropped group failed. Only a group whose samples were all scored has advantages."""
    return all(map(math.isnan, group.advantages))


def _of_failures(prompts: list[str], since: int | None) -> str:
    """Returns a line that names the failed groups' prompts. `since` is the step at which the export resumed."""
    if not prompts:
        return ""
    names = list(dict.fromkeys(prompts))
    listed = ", ".join(names[:NAMED_FAILURES])
    if len(names) > NAMED_FAILURES:
        listed += f" and {len(names) - NAMED_FAILURES} more"
    count = f"{len(prompts)} groups failed" + ("" if since is None else f" from step {since} on")
    return f"\n{count}, of the prompts {listed}. --rejected exports such groups with their causes."


def _write(out: Path, step: int, accepted: list[StoredGroup], dropped: list[StoredGroup]) -> None:
    tables = [export_table(group, step, accepted=True) for group in accepted]
    tables += [export_table(group, step, accepted=False) for group in dropped]
    if not tables:
        return
    table = pa.concat_tables(tables)
    groups = accepted + dropped
    with storage_errors(out):
        if any(group.images for group in groups):
            table = table.append_column(_IMAGES, [[cell for group in groups for cell in _write_images(out, group)]])
        with replacing(out / f"batch-{step:06}.parquet") as draft:
            pq.write_table(table, draft)


def _write_images(out: Path, group: StoredGroup) -> list[list[list[str]]]:
    """Writes a group's images that are not there yet. Returns their paths by sample and by sequence."""
    paths = {key: f"images/{key.hex()}.png" for key in group.images}
    (out / "images").mkdir(exist_ok=True)
    for key, path in paths.items():
        if not (out / path).exists():
            with replacing(out / path) as draft:
                draft.write_bytes(group.images[key])
    return [[[paths[key] for key in keys] for keys in wire.image_keys(sample)] for sample in group.samples] or [[]]
