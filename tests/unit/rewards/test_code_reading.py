"""How the `code` reward reads a reply and a row, and compares outputs. Nothing here starts a process."""

import base64
import json
import pickle
import zlib

import pytest

from rollout_service.rewards.coding import rows
from rollout_service.rewards.coding.inside.cases import _is_same, _is_same_text
from rollout_service.rewards.coding.replies import code_in, sources_of
from rollout_service.rewards.coding.rows import ExampleTests, PythonTests, read_tests

CODE = "def add(a, b):\n    return a + b\n"
DOCUMENTED = 'def add(a, b):\n    """Use it so:\n\n    ```python\n    add(1, 2)\n    ```\n    """\n    return a + b\n'


@pytest.mark.parametrize("code", [CODE, DOCUMENTED, 'page = """\n```\nx\n```\n"""\n'])
@pytest.mark.parametrize(
    "reply",
    [
        "CODE",
        "<answer>CODE</answer>",
        "<think>```python\nwrong\n```</think><answer>```python\nCODE```</answer>",
        "First\n```text\nplan\n```\nthen ```python\nwrong = 1\n```\nor rather: ```Python3 \nCODE```\nDone.",
        "Here:\n```\nCODE```",
        "````py title=a.py\nCODE````\nIt prints:\n```\n3\n```",
        "I will use a ```python block, as asked.\n\n```python\nCODE```",
        "It goes in ```python ... ```\nor in ``` fences\n```python\nCODE```",
        "```\nCODE```\nOutput:\n```\n[3]\n```",
        "~~~python\nCODE~~~",
        "```python\nCODE",
    ],
)
def test_the_code_is_found_whole(reply, code):
    assert code_in(reply.replace("CODE", code)) == code


def test_indented_blocks_examples_of_use_and_unfinished_reasoning():
    listed = "1. Code:\r\n   ```python\r\n   add = max\r\n   ```\r\n"
    assert sources_of(code_in(listed), "", None) == ["add = max\n"]
    assert code_in("```python\nadd = max```") == "add = max"
    assert code_in(f"```python\n{CODE}```\nUse:\n```python\nprint(add(1, 2))\n```") == CODE
    assert code_in(f"```python\n{CODE}```\nOr:\n```python\nadd = max\n```") == "add = max\n"
    assert code_in(f"<think>```python\n{CODE}```") == ""


@pytest.mark.parametrize(
    "aside",
    [
        "from solution import add\ndef test_add(): assert add(1, 2) == 3",
        "def main(): print(add(1, 2))\nmain()",
        ">>> add(1, 2)\n3",
        "print(add(1, 2))",
        "3",
    ],
)
def test_blocks_that_show_the_code_at_work_are_passed_over(aside):
    assert code_in(f"```python\n{CODE}```\n" + f"Then:\n```python\n{aside}\n```\n" * 2) == CODE


@pytest.mark.parametrize(
    "later", ["def add(a, b): return add(b, a)\n", "def add(a, b:\n", "print(input())\n", "def run(add): add(1)\n"]
)
def test_a_later_attempt_replaces_the_code(later):
    assert code_in(f"```python\n{CODE}```\nOr:\n```python\n{later}```") == later


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def test_the_sets_own_columns_are_read():
    mbpp = {"test_list": ["assert f(x)"], "test_setup_code": "x = 1", "test_imports": ["import math"]}
    assert read_tests(mbpp, None, None) == PythonTests(
        sources=["import math", "x = 1", "assert f(x)"], entry_point=None
    )
    assert read_tests({"tests": "", "test_list": ["assert f()"]}, None, None).sources == ["assert f()"]
    public, private = (json.dumps([{"input": text, "output": text, "testtype": "stdin"}]) for text in "ab")
    live = {"public_test_cases": public, "private_test_cases": packed(private)}
    assert read_tests(live, None, None) == ExampleTests(cases=[("a", "a"), ("b", "b")])
    assert read_tests({}, json.dumps(public), None) == ExampleTests(cases=[("a", "a")])
    huge = '{"fn_name": "f", "inputs": [[1]], "outputs": [-1' + "0" * 5000 + "7]}"
    assert read_tests({"input_output": huge}, None, None).cases == [([1], -(10**5001) - 7)]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"other": 1}, "no tests in tests or test or .* It has 'other'"),
        ({"tests": []}, "empty"),
        ({"input_output": ""}, "empty"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "empty"),
        ({"tests": "assert ("}, "neither JSON nor Python"),
        ({"tests": 7}, "expected Python, or inputs and outputs"),
        ({"test": "def check(candidate): assert candidate()"}, "no entry_point"),
        ({"tests": {"inputs": ["1", "2"], "outputs": ["1"]}}, "2 inputs and 1 outputs"),
        ({"tests": {"inputs": [[[1]]], "outputs": [1]}}, "no fn_name"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "no fn_name or func_name"),
        ({"private_test_cases": packed(print)}, "other than text"),
        ({"private_test_cases": packed("x" * 2**21)}, "more than 1 MiB"),
    ],
)
def test_a_row_without_usable_tests_is_refused(row, error, monkeypatch):
    monkeypatch.setattr(rows, "PACKED_BYTES", 2**20)
    with pytest.raises(ValueError, match=error):
        read_tests(row, None, None)


def test_outputs_are_compared_by_word_and_only_decimals_have_a_tolerance():
    same = [("1  2 \r\n3\n\n", "1 2\n3"), ("0.33333333", "0.333333"), ("2", "2.000"), ("2.0", "2"), ("1e-9", "0.0")]
    other = [("1 2", "1\n2"), ("yes", "YES"), ("007", "7"), ("nan", "0.5"), ("", "0"), (f"{10**17}.0", f"{10**17 + 1}")]
    assert [_is_same_text(*pair) for pair in same + other] == [True] * len(same) + [False] * len(other)
    same = [([(1, 2)], [[1, 2]]), ({1: (2,)}, {"1": [2]}), (0.1 + 0.2, 0.3), (2 / 3, 0.66667), (2, 2.0)]
    other = [([1], [1, 1]), ({1, 2}, [1, 2]), (0.500004, 0.5), (1e17, 10**17 + 1), ("1", 1), (None, [])]
    assert [_is_same(*pair) for pair in same + other] == [True] * len(same) + [False] * len(other)
