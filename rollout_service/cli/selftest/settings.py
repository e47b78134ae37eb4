"""The config of the trial run: the user's model, engine and sampling, with prompts and a reward of our own."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout_service.cli.selftest.gpus import list_gpus
from rollout_service.cli.selftest.tiny_model import save_tiny_model
from rollout_service.config.engines.base import EngineConfig
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError

MAX_NEW_TOKENS = 24  # enough for a steady mean, and few enough for a large model on a CPU
MIN_GROUPS = 4
# They can go on in many ways. A token that is certain has a log-prob of 0 at any temperature.
_OPENINGS = (
    "Once upon a time, in a small",
    "The most surprising thing about the sea is",
    "Dear Maria, I am writing to tell you",
    "Here are some ideas for the weekend:",
)
_REWARDS = [{"function": "regex", "args": {"pattern": "."}}]


def trial_config(source: str | None, overrides: Sequence[str], scratch: Path) -> Config:
    """Writes the prompts into `scratch`, and the tiny model if no other is named. Raises `ConfigError`."""
    tiny = scratch / "tiny-model"
    prompts = scratch / "prompts.jsonl"
    defaults = {
        "model": str(tiny),
        "prompts": [str(prompts)],
        "rewards": _REWARDS,
        # Not the defaults, under which log-probs from before the temperature or after top-k would look right.
        "sampling": {"temperature": 0.7, "top_p": 0.95, "top_k": 50},
    }
    given = load_config(source or defaults, overrides)
    _refuse_untestable(given.engine)
    if given.model == str(tiny):
        save_tiny_model(tiny, with_experts=given.routed_experts)
    groups = max(MIN_GROUPS, 2 * given.engine.replicas)  # so that every engine makes some
    _write_prompts(prompts, groups)
    return load_config(
        {
            "model": given.model,
            "engine": _engine_section(given.engine, with_memory_saver=not source),
            "sampling": given.sampling.model_dump(exclude_unset=True)
            | {"max_new_tokens": MAX_NEW_TOKENS, "routed_experts": given.routed_experts},
            "budget": {"stall_seconds": given.budget.stall_seconds},
            "prompts": [{"path": str(prompts), "chat": False}],
            "rewards": _REWARDS,
            # A batch is begun only when the one before it is acknowledged.
            "batch": {"groups": groups, "group_size": 2, "max_staleness": None, "max_queued": 1},
        }
    )


def _refuse_untestable(engine: EngineConfig) -> None:
    if not engine.makes_tokens:
        raise ConfigError(
            "engine.kind: selftest compares the log-probs of tokens, and this kind of engine makes none. "
            "Try it with `run --batches 1`, and a class of your own with rollout_service.testing.check_engine."
        )
    if engine.urls:
        raise ConfigError(
            "engine.urls: selftest would overwrite the weights of these servers. To try a server that it starts "
            "itself, add 'engine.urls=[]' engine.observe_only=false. `verify` checks a running service's log-probs."
        )


def _engine_section(engine: EngineConfig, *, with_memory_saver: bool) -> dict[str, Any]:
    section = engine.model_dump(exclude_unset=True)
    section["max_restarts"] = 0  # a restart would hide a crash
    section["kv_cache_on_update"] = "recompute"  # or log-probs would rightly differ from the new weights'
    unset = engine.kind == "sglang" and "enable_memory_saver" not in engine.flags
    if with_memory_saver and unset and engine.gpus_wanted and list_gpus():
        section["args"] = engine.args | {"enable_memory_saver": True}
    return section


def _write_prompts(path: Path, count: int) -> None:
    """As many as a batch has, so that each batch would hit a prefix cache that an update failed to flush."""
    openings = itertools.islice(itertools.cycle(_OPENINGS), count)
    rows = [{"prompt": f"{number}. {opening}"} for number, opening in enumerate(openings, 1)]
    path.write_text("\n".join(map(json.dumps, rows)))
