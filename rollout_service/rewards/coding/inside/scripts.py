"""Runs tests that are written in Python: assertions, test functions, and files for unittest or pytest.

The tests are instrumented to record which checks ran and which assertions failed, even if they catch the failure.
"""

import ast
import contextlib
import keyword
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from rollout_service.rewards.coding.inside.codec import TESTS_MODULE
from rollout_service.rewards.coding.inside.names import CodeNames
from rollout_service.rewards.coding.inside.subject import Subject, describe

RECORD = "__record__"  # the name under which the rewritten tests find their `CheckRecord`
_CHECKS = re.compile(r"_?assert.*|raises|warns|fail(If|Unless).*", re.IGNORECASE)
_FAILS = re.compile(r"fail|_?exit|quit")
_EXPECTS_FAILURE = re.compile(r"xfail|expectedFailure|[rR]aises\w*\(AssertionError")
_NEEDS_PYTEST = re.compile(r"\bpytest\b|^def (setup|teardown)_(module|function)\b", re.MULTILINE)
# The model's code shares the folder, so pytest reads nothing from there.
_PYTEST_FLAGS = (
    *("-x", "-q", "--tb=no", "--assert=plain", "--capture=sys", "--noconftest", "-c", os.devnull),
    *("-p", "no:cacheprovider", "-p", "no:faulthandler", "--rootdir", os.path.dirname(keyword.__file__)),
)
_GENERATOR = 0x20 | 0x200  # of a function's flags: plain or async


class CheckRecord:
    """The record that instrumented tests keep of their checks and of their first failed assertion."""

    def __init__(self) -> None:
        self.checks = 0  # that ran
        self.came_near = False  # a block with a check was entered, so the code's results may have led past it
        self.failure: tuple[BaseException, str] | None = None  # the first assertion that failed, and its source
        self.entered: set[str] = set()  # the test functions that the tests have called themselves

    def count(self) -> None:
        self.checks += 1

    @contextlib.contextmanager
    def asserting(self, source: str, any_error_fails: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if any_error_fails or (isinstance(error, AssertionError) and not _came_from_a_call(error)):
                self.failure = self.failure or (error, source)
            raise


def _instrumented(source: str) -> ast.Module:
    """Returns the tests, instrumented to report to the record.

    Raises `ValueError` for an assertion that cannot fail.
    """
    tree: ast.Module = _Recording(records_failures=not _EXPECTS_FAILURE.search(source)).visit(ast.parse(source))
    return ast.fix_missing_locations(tree)


class _Recording(ast.NodeTransformer):
    def __init__(self, *, records_failures: bool) -> None:
        self._records_failures = records_failures
        self._catches_all = False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        is_check = isinstance(node, ast.stmt) and _is_check(node)
        has_a_check = any(isinstance(each, ast.stmt) and _is_check(each) for each in ast.walk(node))
        outer = self._catches_all
        self._catches_all |= isinstance(node, ast.Try) and any(map(_catches_all, node.handlers))
        self.generic_visit(node)
        self._catches_all = outer
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            node.body.insert(0, _statement(f"{RECORD}.entered.add({node.name!r})", node))
        if has_a_check and not is_check:
            near = _statement(f"{RECORD}.came_near = True", node)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                node.body.insert(0, near)
            elif isinstance(node, ast.For | ast.While | ast.If | ast.Try | ast.With | ast.Match):
                return [near, node]
        if isinstance(node, ast.Assert):
            if isinstance(node.test, ast.Tuple) and node.test.elts:
                raise ValueError(f"line {node.lineno} asserts a tuple, which is always true")
            if self._records_failures:
                any_error_fails = self._catches_all and isinstance(node.test, ast.Compare)
                source = ast.unparse(node.test)[:200]
                recorded = _statement(f"with {RECORD}.asserting({source!r}, {any_error_fails}): pass", node)
                recorded.body = [node]
                node = recorded
        return [_statement(f"{RECORD}.count()", node), node] if is_check else node


def _statement(source: str, place: ast.AST) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_check(statement: ast.stmt) -> bool:
    """Whether running this statement can fail on a wrong result."""
    if isinstance(statement, ast.Assert):
        return not isinstance(statement.test, ast.Constant)
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return False
    if isinstance(statement, ast.If | ast.Try):
        return any(_fails(node) for node in ast.walk(statement))
    if isinstance(statement, ast.With):
        return any(_calls(item.context_expr, _CHECKS) for item in statement.items)
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
    return is_simple and any(_calls(node, _CHECKS) for node in ast.walk(statement))


def _fails(node: ast.AST) -> bool:
    is_false = isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and not node.test.value
    return is_false or isinstance(node, ast.Raise) or _calls(node, _FAILS)


def _calls(node: ast.AST, names: re.Pattern[str]) -> bool:
    called = node.func if isinstance(node, ast.Call) else None
    return bool(names.fullmatch(getattr(called, "attr", None) or getattr(called, "id", None) or ""))


def _catches_all(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(re.search(r"\b(Base)?Exception\b", ast.unparse(handler.type)))


def _came_from_a_call(error: BaseException) -> bool:
    """Whether the exception was raised below the assertion, as by code that checks its own arguments."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(trace and RECORD not in trace.tb_frame.f_globals)


def run_scripts(subject: Subject, sources: list[str], helpers: str, entry_point: str | None) -> None:
    """Runs the tests, and returns only if they checked the code and nothing failed. `helpers` is the prompt's code."""
    record = CheckRecord()
    names = CodeNames(subject, list(map(ast.parse, [helpers, *sources])), entry_point)
    pieces = [compile(_instrumented(source), "tests", "exec", dont_inherit=True) for source in sources]
    module = sys.modules[TESTS_MODULE] = types.ModuleType(TESTS_MODULE)
    vars(module).update({"__builtins__": names, "__file__": "tests.py", RECORD: record})
    subject.may_stop_iteration = any("StopIteration" in source for source in sources)
    _disable_mains(sources)
    try:
        exec(helpers, vars(module))
        for source, piece in zip(sources, pieces, strict=True):
            record.entered.clear()
            _execute(piece, module, subject)
            _run_defined_tests(source, module, record, subject)
    except BaseException as error:
        if not record.failure or not subject.has_begun:
            subject.fail(error)
    if record.failure:
        failure, source = record.failure
        subject.end("failed" if subject.has_begun else "broken", f"{describe(failure)} (in {source})")
    if not record.checks or not names.are_used:
        if subject.has_raised or (names.are_used and record.came_near):
            subject.end("failed", "the code gave the tests nothing to check")
        why = "they never use the code" if record.checks else "they are empty or run nothing that checks a result"
        subject.end("broken", f"{why}, so any completion would pass")


class NotPassed(Exception):
    """Raised when a test function fails, with a description of the failure."""


def _disable_mains(sources: list[str]) -> None:
    """Disables `unittest.main` and `pytest.main`, since a file that runs its own tests might ignore their result."""
    for name in ("unittest", "pytest"):
        if any(re.search(rf"\b{name}\b", source) for source in sources):
            with contextlib.suppress(ImportError):
                library: Any = __import__(name)
                library.main = lambda *_, **__: None


def _execute(piece: types.CodeType, module: types.ModuleType, subject: Subject) -> None:
    try:
        exec(piece, vars(module))
    except SystemExit as error:
        if error.code or subject.has_exited:
            raise


def _run_defined_tests(source: str, module: types.ModuleType, record: CheckRecord, subject: Subject) -> None:
    """Runs the test functions and classes that have not run yet, and removes them from the module."""
    members = vars(module)
    case = getattr(sys.modules.get("unittest"), "TestCase", ())
    functions = {}
    classes = {}
    for name, value in list(members.items()):
        if type(value) is types.FunctionType and name.startswith("test") and name in record.entered:
            continue
        if type(value) is types.FunctionType and name.startswith("test"):
            functions[name] = value
        elif issubclass(type(value), type) and value.__module__ == TESTS_MODULE and _has_tests(name, value, case):
            classes[name] = value
    if not functions and not classes:
        return
    if any(function.__code__.co_flags & _GENERATOR for function in functions.values()):
        subject.end("broken", "a test function yields, so it would check nothing")
    is_simple = all(issubclass(each, case) for each in classes.values()) and not any(
        map(_has_arguments, functions.values())
    )
    if is_simple and not _NEEDS_PYTEST.search(source):
        for function in functions.values():
            _finished(function())
        _run_unittest(list(classes.values()))
    else:
        _run_pytest(module, record.entered.copy(), subject)
    for name in (*functions, *classes):
        del members[name]


def _has_tests(name: str, kind: type, case: Any) -> bool:
    is_named_so = name.startswith("Test") and any(member.startswith("test") for member in dir(kind))
    return is_named_so or issubclass(kind, case)


def _has_arguments(function: types.FunctionType) -> bool:
    return function.__code__.co_argcount > len(function.__defaults__ or ())


def _finished(result: object) -> None:
    if isinstance(result, types.CoroutineType):
        import asyncio

        result = asyncio.run(result)
    if result is False:
        raise NotPassed("a test returned False")


def _run_unittest(classes: list[type]) -> None:
    if not classes:
        return
    import unittest

    class _Result(unittest.TestResult):
        def _exc_info_to_string(self, error: Any, test: object) -> str:
            return describe(error[1])

    result = _Result()
    result.failfast = True
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, classes)).run(result)
    for test, why in [*result.errors, *result.failures, *((each, "passed") for each in result.unexpectedSuccesses)]:
        raise NotPassed(f"{test.id().removeprefix(TESTS_MODULE + '.')}: {why}")


def _run_pytest(module: types.ModuleType, have_run: set[str], subject: Subject) -> None:
    try:
        import pytest
    except ImportError:
        subject.end("broken", "they need pytest, which the sandbox's Python lacks")
    failures: list[str] = []

    class _Module(pytest.Module):
        def _getobj(self) -> types.ModuleType:
            return module

    class _Plugin:
        def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
            return _Module.from_parent(parent, path=module_path)

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if item.cls or item.originalname not in have_run]

        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
            names = pyfuncitem._fixtureinfo.argnames  # noqa: SLF001
            _finished(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
            return True

        def pytest_exception_interact(self, node: Any, call: Any) -> None:
            if isinstance(error := call.excinfo.value, pytest.FixtureLookupError):
                subject.end("broken", f"{node.name} needs the fixture {error.argname}, and there is none")
            failures.append(f"{node.name}: {describe(error)}")

    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ.pop("PYTEST_PLUGINS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # The tests are on no disk, where the model could read them. Any read-only file can stand for theirs.
    code = sys.modules["_pytest.config"].main([*_PYTEST_FLAGS, keyword.__file__], plugins=[_Plugin()])
    if failures or code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise NotPassed(failures[0] if failures else f"pytest ended with {code!r}")
