"""What a caller without the token may see. Any cause may quote a sample, as may a name that users' code makes up."""

import ast
import contextlib
import sys
from collections import Counter
from importlib.machinery import PathFinder
from pathlib import Path

from msgspec.structs import replace

from rollout_service.config.schema import Config
from rollout_service.core.filters import BUILT_IN_REASONS
from rollout_service.core.snapshot import Snapshot
from rollout_service.errors import ResubmissionBudgetExceeded, RolloutError
from rollout_service.usercode.loading import import_path

WITHHELD = "The cause needs the token."


def public_message(error: RolloutError) -> str:
    """The first line of a budget's error has only numbers."""
    if isinstance(error, ResubmissionBudgetExceeded):
        return f"{str(error).splitlines()[0]} The rest needs the token."
    return WITHHELD


def fixed_names(config: Config) -> frozenset[str]:
    """Those reasons and names of scores that no model can have written: the config or the source code spells them."""
    entries = [*config.filters, *config.rewards, *(player.code for player in config.players if player.code)]
    names = {*BUILT_IN_REASONS, "agent", "environment", *(entry.label for entry in entries)}
    names.update(teacher.kl_score for teacher in config.teachers)
    for entry in entries:
        if not entry.built_in:
            names |= _spelled_in(entry.function.rpartition(":")[0])
    return frozenset(names)


def with_names_among(snapshot: Snapshot, names: frozenset[str]) -> Snapshot:
    """Any other reason is counted as `other`, and any other score is left out."""
    counts = dict(snapshot.counts)
    if "rejected" in counts:
        counts["rejected"] = Counter[str]()
        for reason, count in snapshot.counts["rejected"].items():
            counts["rejected"][reason if reason in names else "other"] += count
    before = {name: mean for name, mean in snapshot.rates.scores_before_filter.items() if name in names}
    after = {name: mean for name, mean in snapshot.rates.scores_after_filter.items() if name in names}
    rates = replace(snapshot.rates, scores_before_filter=before, scores_after_filter=after)
    return replace(snapshot, counts=counts, rates=rates)


def _spelled_in(where: str) -> set[str]:
    """The strings and keywords in a file or a module. It is not imported, since it is users' code."""
    names = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(_source_of(where).read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.add(node.value)
            elif isinstance(node, ast.keyword) and node.arg:
                names.add(node.arg)
    return names


def _source_of(where: str) -> Path:
    if where.endswith(".py"):
        return Path(where)
    folders = sys.path + import_path()
    origin = None
    for part in where.split("."):
        spec = PathFinder.find_spec(part, folders)
        origin = spec.origin if spec else None
        folders = list(spec.submodule_search_locations or []) if spec else []
    return Path(origin or "")
