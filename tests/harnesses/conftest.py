import json

import pytest

from tests.harnesses.coding import TASKS


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    TASKS["write_tasks"](folder := tmp_path_factory.mktemp("tasks"))
    return folder


@pytest.fixture
def row(tasks):
    """The first task, whose program is median.py."""
    row = json.loads((tasks / "train.jsonl").read_text().splitlines()[0])
    return row | {key: str(tasks / row[key]) for key in ("repo", "tests")}
