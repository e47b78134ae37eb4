"""What `deploy/submit.sh` has Ray upload."""

import json
import os
import subprocess
from pathlib import Path

from ray._private.runtime_env.packaging import _get_excludes

SUBMIT = Path(__file__).parents[3] / "deploy/submit.sh"


def test_only_the_services_own_folder_of_runs_is_left_out(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\nuntil [ "$1" = --runtime-env ]; do shift; done\ncat "$2"')
    (tmp_path / "ray").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.run([SUBMIT, "demo"], env=variables, capture_output=True, check=True).stdout
    is_left_out = _get_excludes(tmp_path, json.loads(printed)["excludes"])
    assert [is_left_out(tmp_path / path) for path in ("runs/1/journal", "data/runs/prompts.jsonl")] == [True, False]
