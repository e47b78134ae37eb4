"""For slime and Miles: --rollout-function-path rollout_service.trainers.slime.generate_rollout

They start and update their engines themselves, so the service that this launches only observes them. A label counts
the trainer's pushes since it last started, and the first push is the weights that it started from.
"""

import atexit
import functools
import importlib
import json
import os
import sys
import urllib.request
from pathlib import Path
from typing import Any

import rollout_service
from rollout_service import ConfigError, Label
from rollout_service.config.loading import load_config
from rollout_service.engines.api import Keys
from rollout_service.errors import describe, storage_errors
from rollout_service.rewards.forms.slime import their_samples

__all__ = ["generate_rollout"]
CONFIG_VARIABLE = "ROLLOUT_SERVICE_CONFIG"
_FLAGS = {
    "model": "hf_checkpoint",
    "batch.groups": "rollout_batch_size",
    "batch.group_size": "n_samples_per_prompt",
    "sampling.temperature": "rollout_temperature",
    "sampling.top_p": "rollout_top_p",
    "sampling.top_k": "rollout_top_k",
    "sampling.max_new_tokens": "rollout_max_response_len",
    "sampling.stop": "rollout_stop",
    "sampling.stop_token_ids": "rollout_stop_token_ids",
}
_sessions: dict[int, "_Session"] = {}  # by the id of their `args`, which they keep alive


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """Prompts, rewards and filters come from the service's config, so `data_source` is not used."""
    if id(args) not in _sessions:
        _sessions[id(args)] = _Session(args, rollout_id)
    session = _sessions[id(args)]
    outputs = _module("rollout.base_types")
    if evaluation:
        return outputs.RolloutFnEvalOutput(data=session.evaluate())
    batch = session.batch(rollout_id)
    kind = _module("utils.types").Sample
    groups = [their_samples(kind, group, getattr(args, "reward_key", None)) for group in batch.groups]
    figures = {
        f"rollout/service/{name}": value for name, value in batch.stats.items() if isinstance(value, int | float)
    }
    return outputs.RolloutFnTrainOutput(samples=groups, metrics=figures)


class _Session:
    def __init__(self, args: Any, rollout_id: int) -> None:
        if not (path := os.environ.get(CONFIG_VARIABLE)):
            raise ConfigError(f"Set {CONFIG_VARIABLE} to the service's config, in the Ray job's runtime environment.")
        self._args = args
        self._urls = _engines_behind(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")
        self._start = self._next = (
            rollout_id if getattr(args, "start_rollout_id", None) is None else args.start_rollout_id
        )
        settings = {key: value for key, flag in _FLAGS.items() if (value := getattr(args, flag, None)) is not None}
        settings |= {"engine.kind": "sglang", "engine.urls": self._urls, "engine.observe_only": True}
        if getattr(args, "colocate", False) or getattr(args, "offload_rollout", False):
            settings["batch.max_staleness"] = 0  # the engines have no memory while the trainer trains
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        self._config = load_config(path, overrides)
        start_step = _first_start(self._config.run_dir, self._start)
        self.client = rollout_service.launch(path, *overrides, f"start_step={start_step}")
        atexit.register(self.client.close)
        # Labels begin again at 1, so whatever an earlier trainer's labels stood for must go.
        label, version = self._weights()
        self.client.rewind(version, label)

    def batch(self, rollout_id: int) -> rollout_service.Batch:
        label, version = self._weights()
        if (bound := self._config.batch.max_staleness) is not None and rollout_id - version > bound:
            raise ConfigError(
                f"Rollout {rollout_id} is asked for while the engines have version {version}. "
                f"This trainer needs batch.max_staleness of {rollout_id - version} or more."
            )
        self.client.update_weights(label, version)
        if rollout_id > self._start:
            self.client.ack(rollout_id - 1)
        batch = self.client.batch(rollout_id)
        self._next = rollout_id + 1
        return batch

    def evaluate(self) -> dict[str, dict[str, list[float]]]:
        self.client.update_weights(*self._weights())
        results = [self.client.evaluate(entry.label) for entry in self._config.evaluations]
        return {result.name: {"rewards": [each for group in result.rewards for each in group]} for result in results}

    def _weights(self) -> tuple[Label, int]:
        label = str(_get(f"{self._urls[0]}/model_info").get("weight_version"))
        if not label.isdecimal():
            raise ConfigError(f"The engines' weight_version is {label!r}, not a count of the trainer's pushes.")
        # An asynchronous trainer pushes at each multiple of its interval. A synchronous one is always up to date.
        every = getattr(self._args, "update_weights_interval", None) or 1
        return Label(label), min(max((self._start // every + int(label) - 1) * every, self._start), self._next)


def _first_start(run_dir: Path | None, start: int) -> int:
    """A resumed run keeps the `start_step` that it began with."""
    if not run_dir:
        return start
    with storage_errors(run_dir):
        if not (run_dir / "journal").exists():
            run_dir.mkdir(parents=True, exist_ok=True)
            (run_dir / "start_rollout_id").write_text(str(start))
        return int((run_dir / "start_rollout_id").read_text())


def _engines_behind(router: str) -> list[str]:
    try:
        return [worker["url"] for worker in _get(f"{router}/workers")["workers"]]
    except (rollout_service.ServiceUnavailable, LookupError):
        return list(_get(f"{router}/list_workers")["urls"])


def _get(url: str) -> dict[str, Any]:
    key = Keys.from_environment().api
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return dict(json.load(answer))
    except (OSError, ValueError) as error:
        raise rollout_service.ServiceUnavailable(f"{url}: {describe(error)}") from None


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{'miles' if 'miles' in sys.modules else 'slime'}.{name}")
