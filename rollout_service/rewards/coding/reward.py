"""The built-in reward `code`. Its annotations are what a config's `args` are checked against."""

import functools
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rollout_service.config.players import Sandbox

if TYPE_CHECKING:
    from rollout_service.rewards.coding.runner import CodeRunner


def code(
    completion: str,
    metadata: dict[str, Any],
    field: str | None = None,
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 10,
    megabytes: Annotated[int, Field(ge=64)] = 1024,
    sandbox: Sandbox = "bubblewrap",
    *,
    prompt: Any = None,
    answer: Any = None,
) -> dict[str, float | str]:
    """1 if the completion's Python passes the row's tests, which run in another process. `failure` says why not.

    Raises `ValueError` for tests that are absent or broken, and `ConfigError` if the sandbox cannot run.
    """
    runner = _runner(sandbox if isinstance(sandbox, str) else tuple(sandbox))
    return runner.score(
        completion, metadata, prompt=prompt, answer=answer, field=field, seconds=seconds, megabytes=megabytes
    )


@functools.cache
def _runner(sandbox: Any) -> "CodeRunner":
    """The sandbox of direct calls, which is tried once. A run makes its own, which hides the run's files too."""
    from rollout_service.rewards.coding.runner import CodeRunner

    return CodeRunner(list(sandbox) if isinstance(sandbox, tuple) else sandbox)
