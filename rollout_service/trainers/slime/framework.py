"""Finds out whether slime or Miles is running, and imports from it. They have the same modules."""

import importlib
import sys
from types import ModuleType
from typing import Any


def is_miles() -> bool:
    """Returns whether the trainer is Miles, rather than slime."""
    return "miles" in sys.modules


def trainer_module(name: str) -> ModuleType:
    """Imports a module of the running trainer."""
    return importlib.import_module(f"{'miles' if is_miles() else 'slime'}.{name}")


def row_class() -> Any:
    """Returns the trainer's `Sample` class, which holds one sequence. This package calls such an object a row."""
    return trainer_module("utils.types").Sample
