"""The settings that make `shell_agent.py` a command or a function."""

import sys

import pytest

from tests.support.services import ROOT

SHELL = str(ROOT / "tests/episodes/shell_agent.py")
COMMAND = {"command": [sys.executable, SHELL]}
FUNCTION = {"function": f"{SHELL}:solve"}
# For grep. A clone in /tmp has gigabytes of programs there, which the sandbox shows.
NOT_INSTALLED = "--exclude-dir=.venv --exclude-dir=node_modules"
both_kinds = pytest.mark.parametrize("kind", [COMMAND, FUNCTION], ids=["command", "function"])
