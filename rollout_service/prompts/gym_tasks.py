"""Prompts from reasoning-gym. The reward `reasoning_gym` scores them."""

import ast
import contextlib
import difflib
from collections.abc import Iterator
from typing import Any

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import ConfigError, describe

DEFAULT_ROWS = 2000
_TEST_SEED = 2**30  # row i has the seed plus i, so the splits need seeds that are far apart


def generate(source: PromptsConfig) -> Iterator[tuple[str, Any]]:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise ConfigError("prompts: `reasoning_gym` needs the extra rollout-service[reasoning-gym].") from None
    if (task := source.reasoning_gym or "") not in DATASETS:
        close = difflib.get_close_matches(task, DATASETS, 1)
        raise ConfigError(f"reasoning-gym has no task {task!r}." + (f" Did you mean {close[0]}?" if close else ""))
    options = {"size": source.limit or DEFAULT_ROWS, "seed": _TEST_SEED * (source.split == "test")} | source.args
    try:
        for number, entry in enumerate(create_dataset(task, **options), 1):
            record = {source.prompt_field: entry["question"], source.answer_field or "answer": entry["answer"]}
            yield f"row {number}", record | {"metadata": _with_literal({"source_dataset": task} | entry["metadata"])}
    except Exception as error:
        raise ConfigError(f"The reasoning-gym task {task} cannot be made: {describe(error)}") from None


def _with_literal(metadata: dict[str, Any]) -> dict[str, Any]:
    """A row is JSON, which turns tuples into lists, and some scorers compare them."""
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(literal := repr(metadata)) == metadata:
            return metadata | {"python_literal": literal}
    return metadata
