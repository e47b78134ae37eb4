"""Prompts from reasoning-gym. The reward `reasoning_gym` scores them."""

import ast
import contextlib
import difflib

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, describe
from rollout_service.prompts.fields import Records

DEFAULT_ROWS = 2000
_TEST_SEED = 2**30  # row i has the seed plus i, so the splits need seeds that are far apart


def generate(source: PromptsConfig) -> Records:
    """The problems of the task that `source.reasoning_gym` names."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise ConfigError("prompts: `reasoning_gym` needs the extra rollout-service[reasoning-gym].") from None
    task = source.reasoning_gym or ""
    if task not in DATASETS:
        close = difflib.get_close_matches(task, DATASETS, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ConfigError(f"reasoning-gym has no task {task!r}.{hint}")
    seed = _TEST_SEED if source.split == "test" else 0
    options = {"size": source.limit or DEFAULT_ROWS, "seed": seed} | source.args
    try:
        for number, entry in enumerate(create_dataset(task, **options), 1):
            record = {
                source.prompt_field: entry["question"],
                source.answer_field or "answer": entry["answer"],
                "metadata": _with_literal({"source_dataset": task} | entry["metadata"]),
            }
            yield f"row {number}", record
    except Exception as error:
        raise ConfigError(f"The reasoning-gym task {task} cannot be made: {describe(error)}") from None


def _with_literal(metadata: dict[str, object]) -> dict[str, object]:
    """A row is JSON, which turns tuples into lists, and some scorers compare them."""
    with contextlib.suppress(ValueError, SyntaxError):
        literal = repr(metadata)
        if ast.literal_eval(literal) == metadata:
            return metadata | {"python_literal": literal}
    return metadata
