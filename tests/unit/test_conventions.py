"""The rules of docs/development.md that neither ruff nor import-linter knows."""

import ast
import collections
import inspect
import pkgutil
import re
from pathlib import Path

import rollout_service
from tests.support.surface import ELSEWHERE

PACKAGE = Path(rollout_service.__file__).parent
NODES = [
    (f"{path.relative_to(PACKAGE)}:{node.lineno}", node)
    for path in sorted(PACKAGE.rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.stmt | ast.Call)
]
DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
CLASSES = [node.name for _, node in NODES if isinstance(node, ast.ClassDef) and not node.col_offset]


def test_a_statement_assigns_one_thing():
    def is_packed(node):
        return isinstance(node, ast.Assign) and all(isinstance(s, ast.Tuple) for s in (node.targets[0], node.value))

    assert [where for where, node in NODES if is_packed(node)] == []


def test_our_classes_are_given_more_than_three_fields_by_keyword():
    def is_positional(node):
        if not isinstance(node, ast.Call) or ast.unparse(node.func).rpartition(".")[2] not in CLASSES:
            return False
        return len(node.args) > 3 or any(isinstance(argument, ast.Starred) for argument in node.args)

    assert [where for where, node in NODES if is_positional(node)] == []


def test_a_class_name_has_one_meaning():
    names = collections.Counter(name for name in CLASSES if not name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_docstring_opens_with_its_subject_and_not_with_a_footnote():
    footnote = re.compile(
        r"(Its?|They|Their|Th(ose|ese|at)|For|Or|So|As|Since|If|When|With(out)?|Also|And|But|Not|Only)\b"
    )
    documented = [(where, node) for where, node in NODES if isinstance(node, DEFINITIONS)]
    assert [where for where, node in documented if footnote.match(ast.get_docstring(node) or "")] == []


def test_each_public_name_has_a_docstring():
    def public(value):
        yield value
        if inspect.ismodule(value):
            for name in value.__all__:
                yield from public(getattr(value, name))
        elif inspect.isclass(value):
            members = (member for name, member in vars(value).items() if not name.startswith("_"))
            yield from (member for member in members if inspect.isfunction(member) or isinstance(member, property))

    # TRL is not installed for this suite.
    others = [pkgutil.resolve_name(f"rollout_service.{name}") for name in ELSEWHERE if ".trl." not in name]
    assert [each for value in [rollout_service, *others] for each in public(value) if not each.__doc__] == []
