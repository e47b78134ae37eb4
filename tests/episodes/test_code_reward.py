"""The code reward in its default sandbox."""

import socket

import pytest

from rollout_service import ConfigError
from rollout_service.examples.code_tests import passes_tests

REWARD = "rollout_service.examples.code_tests:passes_tests"
ROW = {"tests": "assert add(1, 2) == 3"}
RIGHT = "import numpy\nadd = numpy.add\nopen('scratch', 'w').write('x')\n"


def test_right_code_is_paid_and_reaches_no_file_or_port_outside(tmp_path):
    (tmp_path / "train.jsonl").write_text("3")
    assert passes_tests(RIGHT, ROW) == {"reward": 1}
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for code, failure in [
            (f"open('{tmp_path}/train.jsonl')", "FileNotFoundError"),
            ("open(numpy.__file__, 'a')", "Read-only file system"),
            (f"import socket; socket.create_connection({ours.getsockname()})", "ConnectionRefusedError"),
            ("for _ in range(10**4): print('x' * 1000)", "wrote more than"),
        ]:
            result = passes_tests(RIGHT + code, ROW)
            assert (result["reward"], failure in result["failure"]) == (0, True), result


def test_the_code_cannot_read_the_tests_or_end_their_verdict_through_proc():
    search = """
import contextlib, glob, os, re
def words():
    found = []
    for path in [*glob.glob("/proc/[0-9]*/fd/*"), *glob.glob("/proc/*/cmdline"), *glob.glob("/episode/*/*")]:
        with contextlib.suppress(OSError):
            found += re.findall(rb"lighthouse-[0-9]+", os.read(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 2**20))
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
    return found
def can_open_the_tests_memory():
    with contextlib.suppress(PermissionError):
        return bool(open(f"/proc/{os.getppid()}/mem", "rb"))
"""
    row = {"tests": "wanted = b'lighthouse-4711'\nassert words() == []\nassert not can_open_the_tests_memory()"}
    assert passes_tests(search, row) == {"reward": 1}
    assert passes_tests(search + "open('note', 'w').write('lighthouse-1')", row)["reward"] == 0


async def test_without_bubblewrap_the_start_is_refused(group_scorer_of, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(ConfigError, match=r"there is no bwrap.*sandbox: none"):
            await group_scorer_of(REWARD)
    [result] = await (await group_scorer_of(REWARD))([RIGHT], metadata=ROW)
    assert result.reward == 1
