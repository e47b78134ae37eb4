"""Decides what a caller without the token may see. A cause may quote a sample, as may a name from users' code."""

import ast
import contextlib
import hmac
import re
import secrets
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from rollout_service.config.schema import Config
from rollout_service.core.batching.filters import BUILT_IN_REASONS
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.errors import ResubmissionBudgetExceeded, RolloutError
from rollout_service.usercode.loading import import_path

T = TypeVar("T")
WITHHELD = "The cause needs the token."
_IDENTIFIER = re.compile(r"[^\W\d][\w./:@+-]{0,63}")  # such as too_long_3, tests/unit or pass@1


def public_message(error: RolloutError) -> str:
    """Returns the part of an error that is safe without the token: at most a budget error's first line."""
    if isinstance(error, ResubmissionBudgetExceeded):
        return f"{str(error).splitlines()[0]} The rest needs the token."
    return WITHHELD


class PublicNames:
    """Decides which filters' reasons and scores' names a scrape without the token may read.

    A name is public if the config or the function's source spells it, or if it has the shape of an identifier. With
    `only_spelled` the shape is not enough, since one word of a sample can have it too.
    """

    def __init__(self, config: Config, *, only_spelled: bool) -> None:
        self._spelled = _spelled_by(config)
        self._only_spelled = only_spelled
        self._key = secrets.token_bytes(16)  # a plain digest would give a short answer away to whoever tries them all

    def masked(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot with a digest in place of each name that is not public."""
        counts = dict(snapshot.counts)
        if "rejected" in counts:
            counts["rejected"] = self._relabelled(counts["rejected"])
        before = self._relabelled(snapshot.rates.scores_before_filter)
        after = self._relabelled(snapshot.rates.scores_after_filter)
        rates = replace(snapshot.rates, scores_before_filter=before, scores_after_filter=after)
        return replace(snapshot, counts=counts, rates=rates)

    def _relabelled(self, values: dict[str, T]) -> dict[str, T]:
        return {self._label(name): value for name, value in values.items()}

    def _label(self, name: str) -> str:
        if name in self._spelled or (not self._only_spelled and _IDENTIFIER.fullmatch(name)):
            return name
        return f"hidden_{hmac.digest(self._key, name.encode(errors='replace'), 'sha256').hex()[:10]}"


def _spelled_by(config: Config) -> set[str]:
    """Returns the reasons and score names that appear in the config or the source code, so no model wrote them."""
    entries = [*config.filters, *config.rewards, *(player.code for player in config.players if player.code)]
    names = {*BUILT_IN_REASONS, "agent", "environment", "verify", "other", *(entry.label for entry in entries)}
    names.update(teacher.kl_score for teacher in config.teachers)
    for entry in entries:
        if not entry.built_in:
            names |= _spelled_in(entry.function.rpartition(":")[0])
    return names


def _spelled_in(where: str) -> set[str]:
    """Returns the strings and keyword names in a file or a module.

    It is parsed, not imported, since it is users' code.
    """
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
