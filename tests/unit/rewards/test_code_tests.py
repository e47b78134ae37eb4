"""The example reward that runs a row's tests. tests/agents/test_code_reward.py has it under bubblewrap."""

import functools

import pytest

from rollout_service import ConfigError, InfrastructureError
from rollout_service.examples import code_tests

passes_tests = functools.partial(code_tests.passes_tests, sandbox="none")
RIGHT = "def add(a, b):\n    return a + b\n"
ROW = {"tests": ["assert add(1, 2) == 3", "assert add(2, 2) == 4, 'two and two'"]}


@pytest.mark.parametrize(
    "completion",
    [
        RIGHT,
        f"<think>```python\nwrong\n```</think>First\n```text\nplan\n```\nthen\n```python\n{RIGHT}```\nDone.",
        "1. Code:\r\n   ```python\r\n   add = lambda a, b: a + b\r\n   ```\r\nOutput:\n```\n3\n```",
        f"{RIGHT}print('hello')\nif __name__ == '__main__':\n    input()",
    ],
)
def test_right_code_is_paid(completion):
    assert passes_tests(completion, ROW) == {"reward": 1}


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("add = lambda a, b: 3", "AssertionError: two and two"),
        ("def (", "SyntaxError"),
        ("import sys; sys.exit(0)", "exited with code 0 before"),
        ("import os; add = lambda a, b: os._exit(0)", "exited with code 0 before"),
        ("while True: pass", "more than 2 s"),
        ("bytearray(2**31)", "MemoryError"),
        ("for _ in range(10**4): print('x' * 1000)", "wrote more than"),
        ("import os\ntry: os.fork()\nexcept BaseException: pass", "os.fork is not allowed"),
        ("import subprocess; subprocess.run('true')", "subprocess.Popen is not allowed"),
        ("import os; os.environ['RUNS_TOKEN']", "KeyError"),
    ],
)
def test_anything_else_gets_0_and_the_reason(code, failure, monkeypatch):
    monkeypatch.setenv("RUNS_TOKEN", "secret")
    result = passes_tests(RIGHT + code, ROW, seconds=2 if "while" in code else 60)
    assert result["reward"] == 0
    assert failure in result["failure"]


def test_tests_may_be_a_list_in_a_tables_cell_and_unfinished_reasoning_has_no_code():
    row = {"tests": '["assert add(1, 2) == 3"]'}
    completions = [RIGHT, "add = max", f"<think>```python\n{RIGHT}```"]
    assert [passes_tests(completion, row)["reward"] for completion in completions] == [1, 0, 0]


def test_a_sandbox_runs_the_command():
    row = {"tests": "import os; assert os.environ['INSIDE']"}
    assert passes_tests("", row, sandbox=["env", "INSIDE=1"]) == {"reward": 1}


def test_a_broken_row_or_sandbox_is_a_failure_and_no_wrong_answer():
    for tests in ([], "def test_add(): assert add(1, 2) == 3", "if __name__ == '__main__': assert add(1, 2) == 3"):
        with pytest.raises(ValueError, match="empty or run nothing"):
            passes_tests(RIGHT, {"tests": tests})
    with pytest.raises(SyntaxError):
        passes_tests(RIGHT, {"tests": "assert ("})
    with pytest.raises(ConfigError, match="did not start"):
        passes_tests(RIGHT, ROW, sandbox=["false"])
    with pytest.raises(InfrastructureError, match="Python did not start"):
        passes_tests(RIGHT, ROW, sandbox=["env", "PATH=/nowhere"])
