"""Reads a row's tests, in the forms in which public sets store them. Tests that cannot be used raise `ValueError`."""

import ast
import base64
import contextlib
import itertools
import json
import pickletools
import re
import warnings
import zlib
from typing import Any, TypeGuard

from msgspec import Struct

from rollout_service.errors import describe, shorten
from rollout_service.prompts.fields import field_in
from rollout_service.prompts.values import BadRow
from rollout_service.rewards.coding.replies import parsed

FIELDS = ("tests", "test", "test_list", "input_output", "public_test_cases", "private_test_cases")
PACKED_BYTES = 2**27  # of LiveCodeBench's private tests, unpacked
_SET_UP = ("test_imports", "test_setup_code")  # MBPP's
_FUNCTION = ("fn_name", "func_name", "metadata.func_name")
_FRAMING = ("PROTO", "FRAME", "MEMOIZE", "BINPUT")  # a pickle's opcodes that add nothing to its value
_PACKED = re.compile(r"eJ[\w+/]{14,}={0,2}")  # zlib's header, in base64


class PythonTests(Struct, kw_only=True):
    """Tests that are pieces of Python, to be run in order in one module."""

    sources: list[str]
    entry_point: str | None
    helpers: str = ""  # the prompt's own code


class ExampleTests(Struct, kw_only=True):
    """Pairs of an input and its expected output: texts for a program, or arguments and a result for a `function`."""

    cases: list[tuple[Any, Any]]
    function: str | None = None
    may_be_wrapped: bool = False  # each result is a list of one item, as APPS and TACO store some results


def read_tests(metadata: dict[str, Any], answer: Any, field: str | None) -> PythonTests | ExampleTests:
    """Reads the tests from `field`, or else from the first of the usual fields, or else from the row's answer."""
    name, value = _located(metadata, answer, field)
    try:
        tests = _stored(value)
        if name == "public_test_cases" and not field:
            parts = [tests or [], _stored(metadata.get("private_test_cases") or [])]
            if not all(isinstance(part, list) for part in parts):
                raise ValueError("the public and the private cases must each be a list")
            tests = list(itertools.chain(*parts))
        if not tests or (isinstance(tests, str) and tests.isspace()):
            raise ValueError("they are empty or run nothing, so any completion would pass")
        if isinstance(tests, str):
            return _python([tests], metadata)
        if isinstance(tests, list) and all(isinstance(each, str) for each in tests):
            return _python(tests, metadata)
        return _examples(tests, metadata)
    except (ValueError, zlib.error) as error:
        raise ValueError(f"the row's tests, in {name!r}, cannot be used: {error}") from None


def _located(metadata: dict[str, Any], answer: Any, field: str | None) -> tuple[str, Any]:
    fields = metadata if answer is None else {"answer": answer} | metadata
    names = [field] if field else [*FIELDS, "answer"]
    if found := [(name, value) for name in names if (value := _field(fields, name)) is not None]:
        return next((each for each in found if each[1]), found[0])  # a table of mixed sets leaves some columns empty
    present = shorten(", ".join(map(repr, fields)) or "no other field", 200)
    raise ValueError(f"the row has no tests in {' or '.join(names)}. It has {present}: name theirs in args.field")


def _field(fields: dict[str, Any], name: str) -> Any:
    with contextlib.suppress(BadRow):
        return field_in(fields, name, setting="field")
    return None


def _stored(value: Any) -> Any:
    """Decodes a list or an object that a table has stored as text. Python source is returned as it is."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    text = _unpacked(value) if _PACKED.fullmatch(value) else value.strip()
    if text.startswith(("[", "{", '"')):
        for read in (lambda text: json.loads(text, parse_int=_integer), ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return _stored(read(text))
    return value


def _integer(digits: str) -> int:
    """Reads an integer of any length, which `int` refuses to."""
    if len(digits) < 4000:
        return int(digits)
    half = len(digits) // 2
    low = _integer(digits[-half:])
    return _integer(digits[:-half]) * int(10**half) + (-low if digits.startswith("-") else low)


def _unpacked(text: str) -> str:
    """Returns the one string in a compressed pickle. It is read from the opcodes, so nothing in the pickle runs."""
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(text), PACKED_BYTES)
    if not unpacker.eof:
        raise ValueError(f"they are cut off, or unpack to more than {PACKED_BYTES >> 20} MiB")
    steps = ((each.name, argument) for each, argument, _ in pickletools.genops(data) if each.name not in _FRAMING)
    first, *others = itertools.islice(steps, 3)
    if "UNICODE" not in first[0] or others != [("STOP", None)]:
        raise ValueError("they are a pickle of something other than text")
    return str(first[1])


def _python(tests: list[str], metadata: dict[str, Any]) -> PythonTests:
    set_up = [_stored(metadata.get(name) or []) for name in _SET_UP]
    sources = [*(line for part in set_up for line in ([part] if isinstance(part, str) else part)), *tests]
    try:
        with warnings.catch_warnings(action="ignore"):
            trees = [ast.parse(source, "tests") for source in sources]
    except SyntaxError as error:
        raise ValueError(f"they are neither JSON nor Python: {describe(error)}") from None
    entry_point = metadata.get("entry_point") or None
    if entry_point and not (isinstance(entry_point, str) and parsed(entry_point)):
        raise ValueError(f"the entry_point is {shorten(repr(entry_point), 40)}, where a function's name is expected")
    statements = [node for tree in trees for node in tree.body]
    if bare := [node for node in statements if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare)]:
        raise ValueError(f"{shorten(ast.unparse(bare[0]), 80)} has no assert, so it cannot fail")
    named = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for check in [node.name for node in statements if _takes_the_candidate(node) and node.name not in named]:
        if not entry_point:
            raise ValueError(f"they define {check}(candidate), and the row has no entry_point to call it with")
        sources.append(f"{check}({entry_point})")
    return PythonTests(sources=sources, entry_point=entry_point)


def _takes_the_candidate(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    if not isinstance(node, ast.FunctionDef):
        return False
    is_a_check = node.name.startswith("check") and [each.arg for each in node.args.args] == ["candidate"]
    return is_a_check or node.name == "check"


def _examples(tests: Any, metadata: dict[str, Any]) -> ExampleTests:
    inputs, outputs = _columns(tests)
    if len(inputs) != len(outputs):
        raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
    if not inputs:
        raise ValueError("they are empty or run nothing, so any completion would pass")
    first = tests if isinstance(tests, dict) else tests[0]
    function = next(filter(None, (_field(each, name) for each in (first, metadata) for name in _FUNCTION)), None)
    if not function:
        if first.get("testtype") == "functional":
            raise ValueError("they call a function, and the row has no fn_name or func_name")
        return ExampleTests(cases=list(zip(map(_text, inputs), map(_text, outputs), strict=True)))
    if all(isinstance(each, str) for each in [*inputs, *outputs]):  # a line of JSON for each argument
        inputs = [[json.loads(line) for line in each.split("\n") if line.strip()] for each in inputs]
        return ExampleTests(cases=list(zip(inputs, map(json.loads, outputs), strict=True)), function=function)
    if not all(isinstance(each, list) for each in inputs):
        raise ValueError(f"each input must be a list of the arguments of {function}")
    may_be_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)
    return ExampleTests(cases=list(zip(inputs, outputs, strict=True)), function=function, may_be_wrapped=may_be_wrapped)


def _columns(tests: Any) -> tuple[list[Any], list[Any]]:
    for given, expected in (("inputs", "outputs"), ("input", "output")):
        if isinstance(tests, dict) and isinstance(tests.get(given), list) and isinstance(tests.get(expected), list):
            return tests[given], tests[expected]
    if isinstance(tests, list) and all(isinstance(case, dict) and case.keys() >= {"input", "output"} for case in tests):
        return [case["input"] for case in tests], [case["output"] for case in tests]
    raise ValueError(f"expected Python, or inputs and outputs, but they are {shorten(repr(tests), 80)}")


def _text(value: Any) -> str:
    """Returns a program's input or output as text. It may be stored as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"with no fn_name, inputs and outputs are text, but one is {shorten(repr(value), 80)}")
    return "".join(f"{line}\n" for line in lines) if isinstance(value, list) else str(value)
