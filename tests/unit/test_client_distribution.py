"""The client's distribution must have every module of ours that its own modules import."""

import ast
import tomllib

from tests.support.services import ROOT

WHOLE = tomllib.loads((ROOT / "pyproject.toml").read_text())
CLIENT = tomllib.loads((ROOT / "deploy/client/pyproject.toml").read_text())
# Each is imported only after a check that the whole package is there.
GUARDED = {"rollout_service/cli/main.py", "rollout_service/history/reader.py"}
GUARDED |= {"rollout_service/filters.py", "rollout_service/rewards/__init__.py"}


def files_imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rollout_service"):
            folder = ROOT.joinpath(*node.module.split("."))
            for module in [folder, *(folder / each.name for each in node.names)]:
                yield from filter(lambda path: path.exists(), [module.with_suffix(".py"), module / "__init__.py"])


def test_it_has_all_that_it_imports():
    named = [ROOT / path for path in CLIENT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].values()]
    files = {file for path in named for file in (path.rglob("*.py") if path.is_dir() else [path])}
    lacking = {str(each.relative_to(ROOT)) for file in files for each in files_imported_by(file) if each not in files}
    assert lacking == GUARDED


def test_it_agrees_with_the_whole_package():
    for key in ("version", "requires-python", "scripts", "entry-points"):
        assert CLIENT["project"][key] == WHOLE["project"][key]
    assert set(CLIENT["project"]["dependencies"]) < set(WHOLE["project"]["dependencies"])
