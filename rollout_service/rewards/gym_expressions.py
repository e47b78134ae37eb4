"""Keeps reasoning-gym's scorers from running an answer as a program.

Some pass the answer to `eval`, and others to SymPy's parser, which ends in `eval` too. While a scorer runs, both get
one that takes only literals, arithmetic and mathematical functions. A scorer treats anything else as unreadable.
"""

import ast
import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Name, ast.Load, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
# SymPy's parser writes the capitalised ones. None of these reaches anything but its arguments.
_FUNCTIONS = (
    *("Symbol", "Function", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min"),
    *("sqrt", "cbrt", "root", "abs", "pow", "max", "min"),
)
_PARSER = "sympy.parsing.sympy_parser"
_turn = threading.RLock()  # the modules are shared by all threads


@contextlib.contextmanager
def only_expressions(reference: object) -> Iterator[None]:
    """Replaces `eval` in reasoning-gym's modules and in SymPy's parser, until the block ends.

    An unsolved `Integral` would pass for any integral's solution, so it is read only if the `reference` has one too.
    """
    functions = (*_FUNCTIONS, "Integral") if "Integral(" in str(reference) else _FUNCTIONS
    with _turn:
        modules = [each for name, each in list(sys.modules.items()) if name.startswith(("reasoning_gym.", _PARSER))]
        for module in modules:
            vars(module)["eval"] = functools.partial(_evaluate, functions)
        try:
            yield
        finally:
            for module in modules:
                vars(module).pop("eval", None)


def _evaluate(
    functions: tuple[str, ...], source: str, outer: Mapping[str, Any] = {}, inner: Mapping[str, Any] = {}
) -> Any:
    """Evaluates an expression without the caller's own variables, which hold the right answer."""
    from sympy import Basic, FunctionClass

    tree = ast.parse(source.strip(), mode="eval")
    names: dict[str, Any] = {"__builtins__": {}}
    for node in ast.walk(tree):
        if not isinstance(node, _SYNTAX):
            raise SyntaxError(f"an answer may have no {type(node).__name__}")
        if isinstance(node, ast.Name):
            value = names[node.id] = inner.get(node.id, outer.get(node.id))
            if value is None or not (node.id in functions or isinstance(value, Basic | FunctionClass)):
                raise NameError(f"name {node.id!r} is not defined")
    return eval(compile(tree, "answer", "eval"), names)
