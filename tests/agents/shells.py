"""The settings that make `shell_agent.py` a command or a function."""

import sys

import pytest

from tests.support.services import ROOT

SHELL = str(ROOT / "tests/agents/shell_agent.py")
COMMAND = {"command": [sys.executable, SHELL]}
FUNCTION = {"function": f"{SHELL}:solve"}
both_kinds = pytest.mark.parametrize("kind", [COMMAND, FUNCTION], ids=["command", "function"])
