"""`open_run`: a history as Arrow tables. It takes no lock, and changes nothing."""

import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollout_service.core.batching.advantages import TOLERANCE, passes
from rollout_service.errors import InvalidRequest, StorageError
from rollout_service.history.folder import HistoryFolder, SampleName, sample_files
from rollout_service.history.sample_file import row_groups
from rollout_service.history.sample_table import SAMPLE_SCHEMA
from rollout_service.history.tables import (
    CHANGE_SCHEMA,
    EVALUATION_SCHEMA,
    GROUP_SCHEMA,
    STEP_SCHEMA,
    read_table,
)

_REWOUND = pa.field("rewound", pa.bool_())
_PROMPT_SCHEMA = pa.schema(
    {
        "prompt_id": pa.string(),
        "source": pa.string(),
        "visits": pa.int64(),
        "pass_rate": pa.float64(),
        "mean_reward": pa.float64(),
        "steps": pa.list_(pa.int64()),
        "pass_rates": pa.list_(pa.float64()),
    }
)


def open_run(run_dir: str | os.PathLike[str]) -> "RunHistory":
    """Opens the history of a live or a stopped run. Each call of its methods reads what is there by then."""
    path = Path(run_dir).expanduser()
    folder = HistoryFolder(path)
    if folder.exists():
        return RunHistory(folder)
    if (path / "journal").exists():
        raise StorageError(f"{path} has no history: its run had `history: false`, or a release that kept none.")
    raise StorageError(f"{path} is not the run_dir of a run that has begun.")


class RunHistory:
    """A run's history as Arrow tables, from `open_run`. Rows that a rewind abandoned have `rewound` set."""

    def __init__(self, folder: HistoryFolder) -> None:
        self._folder = folder

    def steps(self) -> pa.Table:
        """A row for each full batch, with its metrics, in the order in which they were made."""
        with self._folder.errors():
            return read_table(self._folder.steps, STEP_SCHEMA)

    def evaluations(self) -> pa.Table:
        """A row for each held-out set and version that it was run on."""
        with self._folder.errors():
            return read_table(self._folder.evaluations, EVALUATION_SCHEMA)

    def changes(self) -> pa.Table:
        """A row for each set or engine in each change that was made to the live run, in order."""
        with self._folder.errors():
            return read_table(self._folder.changes, CHANGE_SCHEMA)

    def samples(
        self, step: int | None = None, *, columns: Sequence[str] | None = None, evaluation: str | None = None
    ) -> pa.Table:
        """A row for each sample of one step, or of all. With `evaluation`, of that set, and `step` is the version."""
        schema = SAMPLE_SCHEMA.append(_REWOUND)
        names = schema.names if columns is None else list(columns)
        if not names or not set(names) <= set(schema.names):
            raise InvalidRequest(f"columns must be a list of some of {', '.join(schema.names)}, not {columns!r}.")
        stored = [name for name in names if name != _REWOUND.name]
        tables = [schema.empty_table().select(names)]
        with self._folder.errors():
            for path in files_of(self._folder, None if step is None else operator.index(step), evaluation):
                rewound = self._folder.is_rewound(path)
                for table in row_groups(path, stored):
                    tables.append(table.append_column(_REWOUND, pa.repeat(rewound, len(table))).select(names))
        return pa.concat_tables(tables).replace_schema_metadata()

    def prompts(self, pass_score: str | None = None) -> pa.Table:
        """A row for each prompt that has been scored, in steps that were not rewound.

        A sample passes if its reward, or else the score named `pass_score`, is 1 or more. Visits without that score
        do not count.
        """
        with self._folder.errors():
            return prompts_of(groups_of(self._folder), pass_score)


def prompts_of(groups: pa.Table, pass_score: str | None) -> pa.Table:
    """Returns each prompt's visits, pass rate and mean reward, from a table that `groups_of` gave."""
    visits = groups.filter(~pc.field("rewound") & (pc.field("fate") != "failed")).sort_by("step")
    if pass_score is not None and len(visits) and pass_score not in (names := score_names(visits)):
        raise InvalidRequest(f"pass_score: no sample has a score {pass_score!r}, only {', '.join(names) or 'rewards'}.")
    rewards = visits["rewards"].combine_chunks()
    values = rewards.flatten().to_numpy()
    owners = pc.list_parent_indices(rewards).to_numpy()
    sizes = pa.array(np.bincount(owners, minlength=len(visits)), pa.float64())
    if pass_score is None:
        passed = pa.array(np.bincount(owners, values >= 1 - TOLERANCE, len(visits)))
    else:
        passed = pc.map_lookup(visits["passes"], pass_score, "first")
    visits = visits.append_column("reward", pc.divide(np.bincount(owners, values, len(visits)), sizes))
    visits = visits.append_column("pass", pc.divide(passed, sizes)).filter(pc.field("pass").is_valid())
    figures = [("step", "count"), ("pass", "mean"), ("reward", "mean"), ("step", "list"), ("pass", "list")]
    prompts = visits.group_by(["prompt_id", "source"], use_threads=False).aggregate(figures)
    return prompts.rename_columns(_PROMPT_SCHEMA.names).cast(_PROMPT_SCHEMA)


def score_names(groups: pa.Table) -> list[str]:
    """Returns the names of the scores that these groups' samples have."""
    entries = pa.list_(pa.struct({"key": pa.string(), "value": pa.int64()}))
    return sorted(pc.unique(pc.struct_field(pc.list_flatten(groups["passes"].cast(entries)), "key")).to_pylist())


def files_of(folder: HistoryFolder, step: int | None, evaluation: str | None) -> list[Path]:
    """Lists the files of samples of a step or an evaluation, the rewound ones included."""
    current = folder.samples if evaluation is None else folder.evaluation_samples
    paths = sample_files(current, step) + sample_files(folder.rewound(current), step)
    if evaluation is None:
        paths += sample_files(folder.filling, step)
    names = {SampleName.of(path): path for path in paths}
    if evaluation is None:  # for a moment, a full batch has the files from before it was full too
        wanted = [name for name in names if not name.part or name._replace(part="") not in names]
    else:
        wanted = [name for name in names if name == SampleName.of_evaluation(evaluation, name.step, name.lineage)]
    return [names[name] for name in sorted(wanted)]


def groups_of(folder: HistoryFolder, where: pc.Expression | None = None) -> pa.Table:
    """Returns a row for each group of the recorded steps and of the filling batch, with a column `rewound`."""
    steps = read_table(folder.steps, STEP_SCHEMA)
    tables = [GROUP_SCHEMA.empty_table()]
    for path in sorted(folder.groups.glob("[0-9]*.parquet")):
        table = read_table(path, GROUP_SCHEMA)
        tables.append(table if where is None else table.filter(where))
    groups = pa.concat_tables(tables)
    rows = pc.index_in(_keys(groups), _keys(steps))
    groups = groups.append_column(_REWOUND, steps["rewound"].take(rows)).filter(pc.is_valid(rows))
    filling = _groups_of_filling(folder)
    filling = filling.filter(pc.invert(pc.is_in(filling["group_id"], groups["group_id"])))
    filling = filling.append_column(_REWOUND, pa.repeat(False, len(filling)))
    return pa.concat_tables([groups, filling if where is None else filling.filter(where)])


def _groups_of_filling(folder: HistoryFolder) -> pa.Table:
    columns = [name for name in GROUP_SCHEMA.names if name not in ("rewards", "passes")]
    groups = {}
    for path in sample_files(folder.filling):
        for table in row_groups(path, [*columns, "sample", "reward", "scores"]):
            for row in table.to_pylist():
                if not row["sample"]:  # a group's first row
                    groups[row["group_id"]] = row | {"rewards": [], "passes": {}}
                if row["fate"] != "failed":
                    group = groups[row["group_id"]]
                    group["rewards"].append(row["reward"])
                    for name, score in json.loads(row["scores"]).items():
                        group["passes"][name] = group["passes"].get(name, 0) + passes(score)
    return pa.Table.from_pylist(list(groups.values()), GROUP_SCHEMA)


def _keys(table: pa.Table) -> pa.ChunkedArray:
    return pc.add(pc.multiply(table["lineage"], 2**32), table["step"])
