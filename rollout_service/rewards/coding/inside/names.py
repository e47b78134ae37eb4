"""Decides which of the tests' names come from the model's code, so that it cannot replace what they check with."""

import ast
import builtins
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from rollout_service.rewards.coding.inside.subject import Subject

_MODULE = "solution"
_ALIASES = {"np": "numpy", "numpy": "numpy", "pytest": "pytest"}


class CodeNames(dict[str, Any]):
    """The tests' built-ins. A name that is neither among them nor the tests' own is fetched from the model's code."""

    def __init__(self, subject: Subject, trees: list[ast.Module], entry_point: str | None) -> None:
        """Works out which names the model's code supplies. Raises `ImportError` if the tests need a missing library."""
        super().__init__(vars(builtins), exit=sys.exit, quit=sys.exit)
        self._subject = subject
        self.are_used = False
        nodes = [node for tree in trees for node in ast.walk(tree)]
        unbound = {node.id for node in nodes if isinstance(node, ast.Name)} - set(_bound_in(nodes))
        self._libraries = _libraries_among(unbound - {entry_point}, nodes)
        wanted = unbound - self._libraries.keys() - self.keys() - {"__file__", "__builtins__"}
        imported = {name: is_needed for tree in trees for name, is_needed in _imported(tree)}
        missing = [name for name in imported if name != _MODULE and not importlib.util.find_spec(name)]
        # Tests that name the code in no other way import it under a name of their own.
        modules = missing if len(missing) == 1 and _MODULE not in imported and not (wanted and _is_plain(nodes)) else []
        if needed := [name for name in missing if imported[name] and name not in modules]:
            raise ImportError(f"they import {', '.join(needed)}, which the sandbox's Python lacks")
        for name in (_MODULE, *modules):
            sys.modules[name] = self._module_named(name)
        if entry_point:
            self.pop(entry_point, None)
        elif not wanted and not _imports_a_name(nodes, {_MODULE, *modules}):  # the task is to write a `sum`, say
            for node in nodes:
                if isinstance(node, ast.Assert) and (called := _first_called(node.test)):
                    self.pop(called, None)

    def __missing__(self, name: str) -> Any:
        if name in self._libraries:
            library = importlib.import_module(_ALIASES.get(name, name))
            if any(hasattr(library, each) for each in self._libraries[name]):  # unlike `datetime.strptime`
                return library
        try:
            return self._fetch(name)
        except AttributeError:
            raise KeyError(name) from None

    def _fetch(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            value = getattr(self._subject.module(), name)
        except AttributeError:
            self._subject.has_raised = True
            raise
        self.are_used = True
        return value

    def _module_named(self, name: str) -> types.ModuleType:
        fetch = self._fetch
        module = self._subject.module

        class _Code(types.ModuleType):
            __all__ = ()  # after `import *`, names are fetched as they are used

            def __getattr__(self, name: str) -> Any:
                return fetch(name)

            def __setattr__(self, name: str, value: Any) -> None:
                setattr(module(), name, value)

            def __delattr__(self, name: str) -> None:
                delattr(module(), name)

        return _Code(name)


def _bound_in(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(name := getattr(node, "name", None), str):
            yield name


def _libraries_among(names: set[str], nodes: list[ast.AST]) -> dict[str, set[str]]:
    """Returns the modules that the tests use unimported, such as `math` in `math.isclose`, and the members used."""
    members = {id(node.value): node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used: dict[str, set[str]] = {name: set() for name in names & (sys.stdlib_module_names | _ALIASES.keys())}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in used:
            used[node.id].add(members.get(id(node), ""))
    return {name: each for name, each in used.items() if "" not in each}


def _imported(node: ast.AST, is_needed: bool = True) -> Iterator[tuple[str, bool]]:
    """Yields each package that is imported, and whether the import is outside any `try`."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], is_needed) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module.partition(".")[0], is_needed
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _imported(child, is_needed and not isinstance(node, ast.Try))


def _imports_a_name(nodes: list[ast.AST], modules: set[str]) -> bool:
    """Whether one of these modules is imported other than by `import *`."""
    return any(
        (isinstance(node, ast.ImportFrom) and node.module in modules and node.names[0].name != "*")
        or (isinstance(node, ast.alias) and node.name in modules)
        for node in nodes
    )


def _is_plain(nodes: list[ast.AST]) -> bool:
    """Whether no `import *` could bind the names that the tests leave unbound."""
    return not any(isinstance(node, ast.alias) and node.name == "*" for node in nodes)


def _first_called(test: ast.expr) -> str | None:
    """Returns the name of the function under test in `assert f(x) == y` or `assert abs(f(x) - y) < z`."""
    result = test.left if isinstance(test, ast.Compare) else test
    called = [getattr(node.func, "id", None) for node in ast.walk(result) if isinstance(node, ast.Call)]
    return None if "eval" in called else next((name for name in called if name != "abs"), "abs" if called else None)
