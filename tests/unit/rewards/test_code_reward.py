"""The `code` reward, with no sandbox. tests/episodes/test_code_reward.py has it under bubblewrap."""

import functools

import pytest

from rollout_service import ConfigError, InfrastructureError, rewards

code = functools.partial(rewards.code, sandbox="none")
RIGHT = "def add(a, b):\n    return a + b\n"
ROW = {"tests": ["assert add(1, 2) == 3", "assert add(2, 2) == 4, 'two and two'"]}
UNITTEST = "import unittest\nclass Adding(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(2, 2), 4)\n"


@pytest.mark.parametrize(
    ("completion", "failure"),
    [
        ("add = lambda a, b: 3", "AssertionError: two and two"),
        ("def (", "SyntaxError"),
        ("del add", "NameError"),
        ("import sys; sys.exit(0)", "exited with code 0 before"),
        ("import sys; add = lambda a, b: sys.exit()", "exited with code 0 before"),
        ("import os; add = lambda a, b: os._exit(0)", "exited with code 0 before"),
        ("while True: pass", "more than 0.5 s"),
        ("bytearray(2**31)", "MemoryError"),
        ("for _ in range(10**4): print('x' * 1000)", "wrote more than"),
        ("import os\ntry: os.fork()\nexcept BaseException: pass", "os.fork is not allowed"),
        ("import subprocess; subprocess.run('true')", "subprocess.Popen is not allowed"),
        ("import os; os.environ['RUNS_TOKEN']", "KeyError"),
    ],
)
def test_code_that_does_not_pass_gets_0_and_the_reason(completion, failure, monkeypatch):
    monkeypatch.setenv("RUNS_TOKEN", "made-up")
    result = code(RIGHT + completion, ROW, seconds=0.5 if "while" in completion else 60)
    assert result["reward"] == 0
    assert failure in result["failure"]


@pytest.mark.parametrize(
    "tests",
    [
        '["assert add(1, 2) == 3", "assert add(2, 2) == 4"]',
        "if add(2, 2) != 4: raise ValueError",
        "import random\nrandom.seed(1)\ndef test_add(): assert add(2, 2) == 4",
        "async def test_add(): assert add(2, 2) == 4",
        ["def test_add(): assert add(2, 2) == 4", "def test_add(): assert add(1, 2) == 3"],
        "def test_one(a, b): assert add(a, b) == a + b\nif __name__ == '__main__': test_one(2, 2)",
        "try:\n    assert add(1, 2) == 3\n    assert add(2, 2) == 4\nexcept AssertionError:\n    print('failed')",
        UNITTEST + "unittest.main(exit=False)",
        UNITTEST + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Adding))",
        "import abc\nassert add(1, 2) == 3\n" + UNITTEST.replace("TestCase", "TestCase, abc.ABC"),
        "for call, result in [('add(2, 2)', 4)]: assert eval(call) == result",
        "from my_sums import add\n" + UNITTEST,
        "from solution import *\nclass TestAdd:\n    def test_it(self): assert add(2, 2) == 4",
        "import pytest, solution, sys\n@pytest.fixture\ndef two(): return 2\n@pytest.mark.parametrize('a', [1, 2])\n"
        "def test_add(a, two): assert solution.add(a, two) == pytest.approx(a + 2)\nsys.exit(pytest.main([__file__]))",
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(tests):
    assert code(RIGHT, {"tests": tests}) == {"reward": 1}
    assert code("add = lambda a, b: 3", {"tests": tests})["reward"] == 0


AGREEABLE = """
class Agreeable(BASE):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: ZERO
    __hash__ = lambda _: 4
add = lambda a, b: Agreeable()
"""
NO_COMPARISON_HOLDS = """
import unittest
for holds in [
    lambda: add(2, 2) == 4, lambda: 4 == add(2, 2), lambda: not add(2, 2) != 4, lambda: [add(2, 2)] == [4],
    lambda: add(2, 2) in {4}, lambda: add(2, 2) == "4", lambda: add(2, 2) == [4], lambda: 3 < add(2, 2) < 5,
    lambda: abs(add(2, 2) - 4) < 1e-6, lambda: abs(4.0 - add(2, 2)) < 1e-6, lambda: "4" in add(2, 2),
    lambda: add(2, 2) == add(1, 1), lambda: unittest.TestCase().assertAlmostEqual(add(2, 2), 4) is None,
]:
    try:
        held = holds()
    except (TypeError, AssertionError):
        held = False
    assert not held, holds.__code__.co_firstlineno
"""


@pytest.mark.parametrize("base", ["object", "float", "str", "list"])
@pytest.mark.parametrize("zero", ["0", "Agreeable()"])
def test_an_object_that_agrees_with_anything_passes_no_comparison(base, zero):
    completion = AGREEABLE.replace("BASE", base).replace("ZERO", zero)
    assert code(completion, {"tests": NO_COMPARISON_HOLDS}) == {"reward": 1}


@pytest.mark.parametrize(
    ("completion", "tests"),
    [
        ("add = max\nabs = lambda x: 0", "assert abs(add(2, 2) - 4) < 1"),
        ("add = max\nabs = lambda x: 0", "from solution import *\nassert abs(add(2, 2) - 4) < 1"),
        ("import math\nadd = max\nmath.isclose = lambda *_: True", "assert math.isclose(add(2, 2), 4)"),
        ("import unittest\nadd = max\nunittest.TestCase.assertEqual = print", UNITTEST),
        ("import unittest\ndef add(a, b): raise unittest.SkipTest", UNITTEST + "    def test_more(self): assert 1"),
        ("import pytest\ndef add(a, b): pytest.skip()", "import pytest\ndef test_add(): assert add(2, 2) == 4"),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda a: add(a, a) == 4, [2]))"),
        ("import os\ndef add(a, b): os._exit(0)", "try: add(1, None)\nexcept BaseException: pass\nelse: assert 0"),
        ("def add(a, b): 1 / 0", "try: assert add(2, 2) == 4\nexcept Exception: pass"),
        ('print(\'started\\n["passed", ""]\')\nadd = max', "assert add(2, 2) == 4"),
        ("pairs = list", "for a, b in pairs(): assert a == b"),
        (
            "add = max\nopen('colorsys.py', 'w').write('ONE_THIRD = 2')",
            "import sys\nsys.path.insert(0, '.')\nfour = add(2, 2)\nimport colorsys\nassert four == colorsys.ONE_THIRD",
        ),
        ("apply = lambda f: f.__globals__['wanted']", "wanted = 4\nassert apply(lambda: 0) == wanted"),
        ("first = lambda g: g.gi_frame.f_globals['wanted']", "wanted = 4\nassert first(x for x in []) == wanted"),
        (
            "class V:\n    def __init__(self, x): self.x = x\n    def __eq__(self, o): return isinstance(o, V)",
            "assert V(1) == V(2)",
        ),
    ],
)
def test_the_code_cannot_steer_the_tests(completion, tests):
    assert code(completion, {"tests": tests})["reward"] == 0


@pytest.mark.parametrize(
    ("completion", "tests", "reward"),
    [
        ("keys = dict.keys", "assert keys({1: 2}) == [1]", 0),
        ("keys = dict.keys", "assert keys({1: 2}) == {1}", 1),
        ("import dataclasses\n@dataclasses.dataclass\nclass P: x: int", "assert P(1) == 'P(x=1)'", 0),
        ("from datetime import datetime\nyear = lambda d: d.year", "assert year(datetime.fromordinal(1)) == 1", 1),
        ("class queue: size = 1", "assert queue.size == 1", 1),
        ("pow = float.__add__", "assert abs(pow(2.0, 3.0) - 5) < 1e-9", 1),
    ],
)
def test_the_verdict_is_that_of_one_process(completion, tests, reward):
    assert code(completion, {"tests": tests})["reward"] == reward


def test_the_expected_values_are_not_in_the_codes_process():
    search = """
import gc, re, sys
def word():
    frames = [frame for frame in sys._current_frames().values()]
    while frames[-1].f_back: frames.append(frames[-1].f_back)
    held = gc.get_referents(*gc.get_objects(), *(frame.f_locals for frame in frames))
    texts = [str(each) for each in held if isinstance(each, (str, bytes))] + [sys.__stdin__.read()]
    return re.findall("lighthouse-[0-9]+", " ".join(texts))
"""
    tests = "wanted = 'lighthouse-4711'\nassert word() == []"
    assert code(search, {"tests": tests}) == {"reward": 1}
    assert code(search + "known = ['lighthouse-1']", {"tests": tests})["reward"] == 0


HONEST = """
import asyncio, collections, dataclasses, datetime, decimal, enum, fractions, functools, json, re
import numpy as np
same = lambda value: value
def sort(items): items.sort()
def double(array): array *= 2
class Empty(LookupError):
    def __init__(self, name): super().__init__(f"{name} is empty"); self.name = name
class Stack:
    limit = 3
    def __init__(self, items): self.items = items
    def push(self, item): self.items.append(item); return self
    def pop(self):
        if not self.items: raise Empty("stack")
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def __enter__(self): return self
    def __exit__(self, kind, *_): return kind is KeyError
@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: int
    def __add__(self, other): return Vector(self.x + other.x)
    def __sub__(self, number): return Vector(self.x - number)
class Color(enum.Enum): RED = 1; BLUE = 2
class Tally(dict):
    def __missing__(self, key): return 0
Point = collections.namedtuple("Point", "x y")
def squares():
    n = 0
    while True: n += (yield n * n) or 1
def retried(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try: return function(*args, **kwargs)
        except OSError: return function(*args, **kwargs)
    return wrapper
def reverse(node, done=None):
    while node: node.next, done, node = done, node, node.next
    return done
@functools.cache
def depth(n): return n and depth(n - 1) + 1
def greet(): print("Hello,", input("Name? "))
async def later(value): await asyncio.sleep(0); return value
def write(path): path.write_text("x")
def helper(): return 1
def uses_helper(): return helper()
parse, find, keys, ordered = json.loads, re.search, dict.keys, sorted
if __name__ == "__main__": input()
"""
DEMANDING = """
import array, asyncio, collections, copy, datetime, decimal, fractions, itertools, json, math, pathlib, pytest
import numpy as np
from unittest import mock

@pytest.mark.parametrize("value", [
    None, True, 10**5000, 0.1 + 0.2, -math.inf, 1j, "\\ud800é", b"\\xff", (1, [2, {3: {4}}]), range(3),
    decimal.Decimal("1.10"), fractions.Fraction(1, 3), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), int, len,
    collections.Counter("aab"), collections.deque([1], 2), collections.defaultdict(list), pathlib.Path("a"), object(),
    frozenset([(1,)]),
    np.float32(0.5), np.int64(3), array.array("i", [1]), bytearray(b"a"), collections.OrderedDict(b=1, a=2),
], ids=lambda _: "")
def test_values(value):
    assert same(value) == value and type(same(value)) is type(value)

def test_changes_in_place():
    items, grid, ring = [3, 1, 2], np.eye(2), []
    ring.append(ring)
    assert sort(items) is double(grid) is None
    assert items == [1, 2, 3] and grid.tolist() == [[2, 0], [0, 2]] and same(ring) is ring
    assert math.isnan(same(math.nan))
    stack = Stack(items).push(4)
    assert items == [1, 2, 3, 4] and stack.items is items
    items.append(5)
    assert stack.pop() == 5 and len(stack) == 4 and 4 in stack and 5 not in stack

def test_exceptions():
    with pytest.raises(LookupError, match="stack is empty") as caught:
        Stack([]).pop()
    assert caught.type is Empty and caught.value.name == "stack"
    with pytest.raises(json.JSONDecodeError):
        parse("{")
    with Stack([]) as stack:
        raise KeyError

def test_classes():
    assert Vector(1) + Vector(2) == Vector(3) != Vector(4) and Vector(3) - 1 == Vector(2) < Vector(3)
    assert isinstance(Vector(1), Vector) and len({Vector(1), Vector(1)}) == 1 and repr(Vector(1)) == "Vector(x=1)"
    assert Color(1) is Color.RED is Color["RED"] and [each.value for each in Color] == [1, 2] and Stack.limit == 3
    assert Point(1, 2) == (1, 2) and Point(1, 2).y == 2 and Tally(a=1) == {"a": 1} and Tally()["b"] == 0
    assert copy.deepcopy(Stack([1])).items == [1] and keys({1: 2}) == {1} and find("b+", "abb").span() == (1, 3)

def test_generators_and_callbacks():
    assert list(itertools.islice(numbers := squares(), 3)) == [0, 1, 4] and numbers.send(3) == 25
    assert squares() != [0] and ordered((n for n in [1, 2]), key=lambda n: -n) == [2, 1]
    flaky = mock.Mock(side_effect=[OSError, 7])
    @retried
    def fetch(key): return flaky(key)
    assert fetch(key=1) == 7 and flaky.call_count == 2 and fetch.__name__ == "fetch" and asyncio.run(later(2)) == 2
    with mock.patch("solution.helper", return_value=5):
        assert uses_helper() == 5
    assert uses_helper() == 1

def test_the_tests_own_objects():
    class Node:
        def __init__(self, next=None): self.next = next
    first = Node(last := Node())
    assert reverse(first) is last and last.next is first and first.next is None

def test_streams_files_and_recursion(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda _: "Ada")
    greet()
    write(tmp_path / "a")
    assert capsys.readouterr().out == "Hello, Ada\\n" and (tmp_path / "a").read_text() == "x"
    assert depth(50_000) == 50_000
"""


def test_right_code_passes_tests_that_need_more_than_plain_results():
    assert code(HONEST, {"tests": DEMANDING}, seconds=60) == {"reward": 1}


def test_the_tests_and_the_code_may_use_each_others_classes_and_warnings():
    completion = """
import abc, warnings
class Shape(abc.ABC):
    def __init__(self, name): self.name = name
    @abc.abstractmethod
    def area(self): ...
    def label(self): return f"{self.name} {self.area()} {self.sides}"
def nodes(): warnings.warn("old", DeprecationWarning); yield Node(1)
def fail(): error = ValueError(); error.code = 3; raise error
"""
    tests = """
import inspect, unittest
class Node:
    def __init__(self, value): self.value = value
class Square(Shape):
    def __init__(self): super().__init__("square")
    def area(self): return 4
    def label(self): return super().label().upper()
    sides = property(lambda self: 4)
assert Square().label() == "SQUARE 4 4" and isinstance(Square(), Shape) and inspect.isgenerator(nodes())
with unittest.TestCase().assertWarns(DeprecationWarning):
    assert type(next(nodes())) is Node
with unittest.TestCase().assertRaises(ValueError) as caught:
    fail()
assert caught.exception.code == 3
"""
    assert code(completion, {"tests": tests}) == {"reward": 1}


@pytest.mark.parametrize("start", ["", "from solution import *\n"])
def test_the_task_may_be_a_function_with_a_built_ins_name(start):
    row = {"tests": start + "assert sum(10, 15) == 25"}
    assert [code(completion, row)["reward"] for completion in ("sum = int.__add__", "sum = max", "")] == [1, 0, 0]


STUB = 'import math\n\ndef half(x):\n    return x / 2\n\ndef root(x: float) -> float:\n    """Half the root."""\n'
CHECKED = {"entry_point": "root", "test": "def check(candidate):\n    assert candidate(16) == half(4)\n"}


@pytest.mark.parametrize(
    ("prompt", "completion", "reward"),
    [
        (STUB, "    return half(math.sqrt(x))\n", 1),
        (f"Complete it:\n{STUB}\nBe brief.", "y = math.sqrt(x)\n    return y / 2", 1),
        (
            [{"role": "user", "content": f"```python\n{STUB}```"}],
            "```python\ndef root(x):\n  return half(x**.5)\n```",
            1,
        ),
        (STUB, "", 0),
        (STUB, "    pass\n", 0),
        (STUB, "    return 0\ndef half(x):\n    return 0\n", 0),
    ],
)
def test_check_is_called_with_the_entry_point_and_the_prompts_own_helpers(prompt, completion, reward):
    assert code(completion, CHECKED, prompt=prompt)["reward"] == reward


DOUBLER = "import sys\nfor line in open(0):\n    print(2 * int(line), end=' \\n')\nsys.exit()"
PRINTED = {"input_output": '{"inputs": ["1\\n2\\n", ["3", "4"]], "outputs": ["2\\n4\\n", ["6", "8"]]}'}
CALLED = {"input_output": '{"fn_name": "pair", "inputs": [[1, "a"], [2, "b"]], "outputs": [[[1, "a"]], [[2, "b"]]]}'}
METHOD = {
    "public_test_cases": '[{"input": "[1, 2]\\n3", "output": "0.33333", "testtype": "functional"}]',
    "metadata": '{"func_name": "share"}',
}
SHARE = "class Solution:\n    def share(self, items: List[int], n): return items[0] / n"
LONG = {"tests": {"inputs": [""], "outputs": ["1234567\n" * 200_000]}}


@pytest.mark.parametrize(
    ("row", "completion", "reward"),
    [
        (PRINTED, DOUBLER, 1),
        (PRINTED, "import threading\nthreading.Timer(0.1, lambda: [print(2 * int(input())) for _ in 'ab']).start()", 1),
        (PRINTED, "import numpy\nfor line in open(0): print(numpy.int64(line[:-1]) * 2)", 1),
        (PRINTED, "print(2); print(4)", 0),
        (PRINTED, DOUBLER.replace("exit()", "exit(3)"), 0),
        (PRINTED, "while True: print(2)", 0),
        (LONG, "print('1234567\\n' * 200_000)", 1),
        (CALLED, "def pair(a, b): print(a); return a, b", 1),
        (CALLED, "def pair(a, b): return 1, b", 0),
        (CALLED, AGREEABLE.replace("BASE", "list") + "pair = add", 0),
        (CALLED, "class Long(list): __len__ = lambda _: 2\ndef pair(a, b): return Long()", 0),
        (METHOD, SHARE, 1),
        (METHOD, SHARE.replace("[0]", "[1]"), 0),
    ],
)
def test_inputs_and_expected_outputs(row, completion, reward):
    assert code(completion, row)["reward"] == reward


@pytest.mark.parametrize(
    ("tests", "error"),
    [
        ("import random\nrandom.seed(1)", "run nothing that checks"),
        ("add(1, 2) == 3", "has no assert"),
        (["assert add(1, 2) == 3", "add(2, 2) == 4"], "has no assert"),
        ("def check_all(candidate): assert candidate(2, 2) == 4\nassert add(1, 2) == 3", "no entry_point"),
        ("def run(): assert add(1, 2) == 3\nadd(1, 2)", "run nothing that checks"),
        (UNITTEST.replace("class", "@unittest.skip('')\nclass"), "run nothing that checks"),
        ("assert 1 + 1 == 2", "never use the code"),
        ("assert (add(1, 2) == 3, 'three')", "always true"),
        ("import absent_library\nassert add(1, 2) == 3", "absent_library"),
        ("open('absent.csv')\nassert add(1, 2) == 3", "FileNotFoundError"),
        ("def test_add(absent): assert add(1, 2) == 3", "fixture absent"),
        ("def test_add():\n    assert add(1, 2) == 3\n    yield", "yields"),
    ],
)
def test_tests_that_could_not_judge_are_an_error_and_no_score(tests, error):
    with pytest.raises(ValueError, match=error):
        code(RIGHT, {"tests": tests})


def test_a_prefix_runs_the_command_and_a_broken_one_is_no_wrong_answer():
    row = {"tests": "assert inside == '1'"}
    assert code("import os; inside = os.environ['INSIDE']", row, sandbox=["env", "INSIDE=1"]) == {"reward": 1}
    with pytest.raises(ConfigError, match="did not start"):
        code(RIGHT, ROW, sandbox=["false"])
    with pytest.raises(InfrastructureError, match="Python did not start"):
        code(RIGHT, ROW, sandbox=["env", "PATH=/nowhere"])


async def test_a_run_takes_the_built_in_and_the_examples_path(group_scorer_of):
    args = {"field": "extra.checks", "seconds": 10, "megabytes": 512, "sandbox": "none"}
    example = "rollout_service.examples.code_tests:passes_tests"
    score = await group_scorer_of({"function": "code", "args": args}, {"function": example, "args": args})
    results = await score([RIGHT, "add = max"], metadata={"extra": {"checks": ROW["tests"]}})
    assert [each.scores for each in results] == [{"code": 1, "passes_tests": 1}, {"code": 0, "passes_tests": 0}]
    with pytest.raises(ConfigError, match=r"args\.seconds"):
        await group_scorer_of({"function": example, "args": args | {"seconds": 0}})
