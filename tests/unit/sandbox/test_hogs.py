"""What happens to a command when the machine, here a pretend one, runs short of memory or disk."""

import signal
import sys
from types import SimpleNamespace

import pytest

from rollout_service.sandbox import hogs
from rollout_service.sandbox.folders import lay_out
from rollout_service.sandbox.workspace import Confinement, Workspace, WorkspaceSpec

MIB = 2**20
TAKES = {"memory": "held = b'x' * SIZE", "disk": "import os; open('big', 'wb').write(os.urandom(SIZE))"}


@pytest.fixture
def workspace(tmp_path):
    lay_out(tmp_path)
    return Workspace(WorkspaceSpec(str(tmp_path), Confinement()))


@pytest.mark.parametrize("short_of", TAKES)
def test_only_a_command_that_has_taken_more_than_is_left_is_killed(workspace, monkeypatch, short_of):
    left = {name: 40 * MIB if name == short_of else 2**40 for name in TAKES}
    monkeypatch.setattr(hogs, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(hogs, "MODEST_BYTES", MIB)
    monkeypatch.setattr(hogs.psutil, "virtual_memory", lambda: SimpleNamespace(available=left["memory"], total=2**40))
    monkeypatch.setattr(hogs.shutil, "disk_usage", lambda _: SimpleNamespace(free=left["disk"]))

    def code_after(size, seconds):
        program = f"{TAKES[short_of].replace('SIZE', str(size))}; import time; time.sleep({seconds})"
        return workspace.run([sys.executable, "-c", program]).returncode

    assert code_after(2 * MIB, 0.2) == 0
    assert code_after(64 * MIB, 60) == -signal.SIGKILL
    left[short_of] = 2**40
    assert code_after(64 * MIB, 0.2) == 0


def test_the_kernel_would_kill_a_command_before_the_service(workspace):
    assert workspace.run("cat /proc/self/oom_score_adj").stdout == "1000\n"
