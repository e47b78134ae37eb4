"""The small tables, which are never thinned: steps, groups, evaluations and changes."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollout_service import wire
from rollout_service.core.changes import Addition, FleetChange, LiveChange, Mix, ResponseLimit
from rollout_service.disk import replacing
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.sample_table import with_all_columns, with_column
from rollout_service.journal.follower import EndedEvaluation, FullBatch, MadeChange, Position
from rollout_service.records import EVALUATION_COUNTS

_TIME = pa.timestamp("us", "UTC")
# Each step's metrics follow as further columns, and so does each evaluation's pass@k.
STEP_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "lineage": pa.int64(),
        "rewound": pa.bool_(),
        "acknowledged": pa.bool_(),
        "restarts": pa.int64(),
        "time": _TIME,
    }
)
EVALUATION_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "version": pa.int64(),
        "lineage": pa.int64(),
        "rewound": pa.bool_(),
        "time": _TIME,
        "prompts": pa.int64(),
        "failed": pa.int64(),
        "skipped": pa.int64(),
        "episode_errors": pa.int64(),
        "mean_reward": pa.float64(),
    }
)
GROUP_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "lineage": pa.int64(),
        "group_id": pa.int64(),
        "prompt_id": pa.string(),
        "source": pa.string(),
        "fate": pa.string(),
        "rejected_for": pa.string(),
        "surplus": pa.bool_(),
        "rewards": pa.list_(pa.float64()),
        "passes": pa.map_(pa.string(), pa.int64()),
    }
)
CHANGE_SCHEMA = pa.schema(
    {
        "number": pa.int64(),
        "time": _TIME,
        "step": pa.int64(),
        "lineage": pa.int64(),
        "kind": pa.string(),
        "source": pa.string(),
        "value": pa.float64(),
        "first_prompt_id": pa.string(),
    }
)
_Cells = dict[str, object]


def read_table(path: Path, schema: pa.Schema) -> pa.Table:
    """Reads a small table, which is empty if its file does not exist yet. Columns that the file lacks are null."""
    if not path.exists():
        return schema.empty_table()
    with pq.ParquetFile(path) as file:  # opened once, since a new file may take its place at any time
        return with_all_columns(file.read(use_threads=False), schema)


class Tables:
    """The writer of the small tables, which saves on `flush`. A step is recorded once `steps.parquet` has it."""

    def __init__(self, folder: HistoryFolder) -> None:
        self._folder = folder
        self._steps = read_table(folder.steps, STEP_SCHEMA)
        self._evaluations = read_table(folder.evaluations, EVALUATION_SCHEMA)
        self._changes = read_table(folder.changes, CHANGE_SCHEMA)
        self._new_groups: dict[Path, list[_Cells]] = {}  # by file
        self._written = (self._steps, self._evaluations, self._changes)

    def has(self, batch: FullBatch) -> bool:
        """Returns whether this batch is recorded already. Batches come in order, so only the last is compared."""
        if not len(self._steps):
            return False
        return (batch.lineage, batch.step) <= (self._steps["lineage"][-1].as_py(), self._steps["step"][-1].as_py())

    def add_batch(self, batch: FullBatch) -> None:
        row: _Cells = {"step": batch.step, "lineage": batch.lineage, "rewound": False, "acknowledged": False}
        row |= {"restarts": batch.restarts, "time": round(batch.time * 1e6)}
        self._steps = _appended(self._steps, STEP_SCHEMA, row, batch.metrics)
        self._new_groups.setdefault(self._folder.groups_file(batch.step), []).extend(_group_rows(batch))

    def add_evaluation(self, ended: EndedEvaluation) -> None:
        """Records an evaluation, in place of any earlier one of the same set and weights."""
        result = ended.result
        key = {"name": result.name, "version": result.version, "lineage": ended.lineage}
        same = [pc.field(name) == value for name, value in key.items()]
        row = key | {"rewound": False, "time": round(ended.time * 1e6)}
        row |= {name: getattr(result, name) for name in EVALUATION_COUNTS}
        row["mean_reward"] = result.mean_reward if result.prompts else None
        passes = {f"pass_at_{k}": rate for k, rate in result.pass_at_k.items()}
        others = self._evaluations.filter(~(same[0] & same[1] & same[2]))
        same_version = pc.and_(pc.equal(others["name"], result.name), pc.equal(others["version"], result.version))
        others = _marked(others, "rewound", pc.and_(same_version, pc.less(others["lineage"], ended.lineage)))
        self._evaluations = _appended(others, EVALUATION_SCHEMA, row, passes)

    def add_change(self, made: MadeChange) -> None:
        """Records a change to the live run, unless a replay has brought it before."""
        if len(self._changes) and made.number <= self._changes["number"][-1].as_py():
            return
        when = {"number": made.number, "time": round(made.time * 1e6), "step": made.step, "lineage": made.lineage}
        new = pa.Table.from_pylist([when | row for row in _change_rows(made.change)], CHANGE_SCHEMA)
        self._changes = pa.concat_tables([self._changes, new]).combine_chunks()

    def move_to(self, position: Position) -> None:
        steps = self._steps
        rewound = pc.and_(
            pc.less(steps["lineage"], position.lineage), pc.greater_equal(steps["step"], position.filling)
        )
        steps = _marked(steps, "rewound", rewound)
        current = pc.and_not(pc.less_equal(steps["lineage"], position.lineage), steps["rewound"])
        self._steps = _marked(steps, "acknowledged", pc.and_(current, pc.less(steps["step"], position.next_step)))
        evaluations = self._evaluations
        older = pc.less(evaluations["lineage"], position.lineage)
        later = pc.greater(evaluations["version"], position.filling)
        self._evaluations = _marked(evaluations, "rewound", pc.and_(older, later))

    def flush(self) -> int:
        """Writes the tables that have changed, and returns the bytes by which their files have grown."""
        grown = 0
        for path, rows in self._new_groups.items():
            new = pa.Table.from_pylist(rows, GROUP_SCHEMA)
            stored = read_table(path, GROUP_SCHEMA)
            unique = pc.invert(pc.is_in(stored["group_id"], new["group_id"]))  # a crash may have left them there
            grown += _write(path, pa.concat_tables([stored.filter(unique), new]))
        self._new_groups = {}
        tables = (self._steps, self._evaluations, self._changes)
        paths = (self._folder.steps, self._folder.evaluations, self._folder.changes)
        for table, written, path in zip(tables, self._written, paths, strict=True):
            if table is not written:
                grown += _write(path, table)
        self._written = tables
        return grown


def _appended(table: pa.Table, schema: pa.Schema, row: _Cells, numbers: dict[str, float]) -> pa.Table:
    fields = [*schema, *(pa.field(name, pa.float64()) for name in numbers)]
    new = pa.Table.from_pylist([row | numbers], pa.schema(fields))
    return pa.concat_tables([table, new], promote_options="default").combine_chunks()


def _marked(table: pa.Table, column: str, rows: pa.ChunkedArray) -> pa.Table:
    """Sets a boolean column in these rows. Returns the very same table if nothing changes, so `flush` skips it."""
    marks = pc.or_(table[column], rows)
    return table if marks.equals(table[column]) else with_column(table, column, marks)


def _write(path: Path, table: pa.Table) -> int:
    before = path.stat().st_size if path.exists() else 0
    with replacing(path) as draft:
        pq.write_table(table, draft, compression="zstd", use_dictionary=False, write_statistics=False)
    return path.stat().st_size - before


def _change_rows(change: LiveChange) -> Iterator[_Cells]:
    match change:
        case Mix():
            for name, ratio in change.weights.items():
                yield {"kind": "weight", "source": name, "value": ratio}
        case ResponseLimit():
            yield {"kind": "max_new_tokens", "source": change.set_name, "value": change.tokens}
        case Addition():
            first = f"{change.set_name}:{change.first_number}"
            yield {"kind": "add_rows", "source": change.set_name, "value": change.block.rows, "first_prompt_id": first}
        case FleetChange():
            for engine in sorted(set(change.before) ^ set(change.after)):
                yield {"kind": "add_engine" if engine in change.after else "drain_engine", "value": engine}


def _group_rows(batch: FullBatch) -> list[_Cells]:
    """Returns the groups table's rows for a batch's own groups, and for the dropped ones that leave with it."""
    delivered = {group.group_id: group for group in batch.groups}
    rows = []
    for group_id, summary in sorted((batch.summaries | batch.surplus).items()):
        group = delivered.get(group_id)
        dropped_as = "rejected" if summary.rejected_for else "failed"
        row: _Cells = {
            "step": batch.step,
            "lineage": batch.lineage,
            "group_id": group_id,
            "prompt_id": summary.prompt_id,
            "source": summary.source,
            "fate": "delivered" if group else dropped_as,
            "rejected_for": summary.rejected_for,
            "surplus": group_id in batch.surplus,
            "rewards": summary.rewards,
            "passes": list(summary.passes.items()),
        }
        if summary.prompt_id:
            rows.append(row)
        elif group:  # a journal of format 1 has only the group
            rewards = [wire.decode_sample(sample).reward for sample in group.samples]
            rows.append(row | {"prompt_id": group.prompt_id, "source": group.source, "rewards": rewards})
    return rows
