"""Instruments tests to record which checks ran and which assertions failed, even if the tests catch the failure."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Any

RECORD = "__record__"  # the name under which the rewritten tests find their `CheckRecord`
_CHECKS = re.compile(r"_?assert.*|raises|warns|fail(If|Unless).*", re.IGNORECASE)
_FAILS = re.compile(r"fail|_?exit|quit")
_EXPECTS_FAILURE = re.compile(r"xfail|expectedFailure|[rR]aises\w*\(AssertionError")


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


def rewritten(source: str) -> ast.Module:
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
