"""The adapter for slime and Miles: --rollout-function-path rollout_service.trainers.slime.generate_rollout

They start and update their engines themselves, so the service that this launches only observes them. A label counts
the trainer's pushes since it last started, and the first push is the weights that it started from.
"""

import argparse
import atexit
import functools
import importlib
import itertools
import json
import os
import re
import sys
import urllib.request
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import rollout_service
from rollout_service import ConfigError, Label
from rollout_service.config.engines.kinds import kinds
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.engines.api import Keys
from rollout_service.errors import describe, storage_errors
from rollout_service.records import EVALUATION_COUNTS, Metrics, unscored_reward
from rollout_service.rewards.forms.slime import their_samples
from rollout_service.trainers.sequences import refuse_unfit

__all__ = ["generate_rollout"]
CONFIG_VARIABLE = "ROLLOUT_SERVICE_CONFIG"
_HTTP_TIMEOUT_SECONDS = 60
# The service's settings that the trainer's flags override.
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


def generate_rollout(args: argparse.Namespace, rollout_id: int, data_source: object, evaluation: bool = False) -> Any:
    """Returns the batch of step `rollout_id`, or the evaluations' rewards, in the trainer's own types.

    Prompts, rewards and filters come from the service's config, so `data_source` is not used.
    """
    if id(args) not in _sessions:
        _sessions[id(args)] = _Session(args, rollout_id)
    session = _sessions[id(args)]
    outputs = _module("rollout.base_types")
    if evaluation:
        data, counts = session.evaluate()
        return outputs.RolloutFnEvalOutput(data=data, metrics=counts)
    batch = session.batch(rollout_id)
    refuse_unfit(batch, "this adapter")
    sample_class = _module("utils.types").Sample
    reward_key = getattr(args, "reward_key", None)
    groups = [their_samples(sample_class, group, reward_key) for group in batch.groups]
    for theirs, ours in zip(itertools.chain(*groups), batch.samples, strict=True):
        if ours.routed_experts is not None:
            theirs.rollout_routed_experts = ours.routed_experts.astype(np.int32)
        if session.teacher:
            theirs.teacher_log_probs = ours.sequences[0].per_token[session.teacher.column].tolist()
    metrics = {f"rollout/service/{name}": value for name, value in batch.metrics.items()}
    return outputs.RolloutFnTrainOutput(samples=groups, metrics=metrics)


class _Session:
    """The service of one trainer, from its first rollout until it exits."""

    def __init__(self, args: argparse.Namespace, rollout_id: int) -> None:
        path = os.environ.get(CONFIG_VARIABLE)
        if not path:
            raise ConfigError(f"Set {CONFIG_VARIABLE} to the service's config, in the Ray job's runtime environment.")
        _check_top_p(args)
        self._args = args
        self._urls = _engines_behind(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")
        start: int | None = getattr(args, "start_rollout_id", None)
        self._start = rollout_id if start is None else start  # the step at which this trainer began
        self._next = self._start  # the step after the last that it fetched
        overrides = _overrides(args, self._urls)
        self._config = load_config(path, overrides)
        _check_config(self._config, args)
        self.teacher = next(iter(self._config.teachers), None)
        start_step = _first_start(self._config.run_dir, self._start)
        self.client = rollout_service.launch(path, *overrides, f"start_step={start_step}")
        atexit.register(self.client.close)
        # Labels begin again at 1, so whatever an earlier trainer's labels stood for must go.
        label, version = self._weights()
        self.client.rewind(version, label)

    def batch(self, rollout_id: int) -> rollout_service.Batch:
        label, version = self._weights()
        bound = self._config.batch.max_staleness
        if bound is not None and rollout_id - version > bound:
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

    def evaluate(self) -> tuple[dict[str, dict[str, list[float]]], Metrics]:
        """Runs every held-out set, and returns each one's rewards and counts of prompts."""
        label, version = self._weights()
        self.client.update_weights(label, version)
        by_name = {}
        counts: Metrics = {}
        for entry in self._config.evaluations:
            result = self.client.evaluate(entry.label)
            # The trainer takes the mean, so rows that were not scored must count too.
            unscored = [unscored_reward(result.rewards)] * ((result.failed + result.skipped) * entry.samples)
            by_name[result.name] = {"rewards": [*itertools.chain(*result.rewards), *unscored]}
            counts |= {f"eval/{result.name}/{name}": getattr(result, name) for name in EVALUATION_COUNTS}
        return by_name, counts

    def _weights(self) -> tuple[Label, int]:
        """The engines' label, and the version that it stands for."""
        label = str(_get(f"{self._urls[0]}/model_info").get("weight_version"))
        if not label.isdecimal():
            raise ConfigError(f"The engines' weight_version is {label!r}, not a count of the trainer's pushes.")
        # An asynchronous trainer pushes at each multiple of its interval. A synchronous one is always up to date.
        interval = getattr(self._args, "update_weights_interval", None) or 1
        later_pushes = int(label) - 1
        pushed_at = (self._start // interval + later_pushes) * interval
        return Label(label), min(max(pushed_at, self._start), self._next)


def _check_top_p(args: argparse.Namespace) -> None:
    """Refuses top-p under slime, which trains on each token's top-p set and asserts that samples have it."""
    top_p = getattr(args, "rollout_top_p", None)
    if top_p not in (None, 1) and hasattr(_module("utils.types").Sample, "rollout_top_p_token_ids"):
        raise ConfigError(
            f"With --rollout-top-p {top_p:g} this trainer needs each token's top-p set (rollout_top_p_token_ids), "
            "which the service does not keep. Use --rollout-top-p 1."
        )


def _check_config(config: Config, args: argparse.Namespace) -> None:
    """Refuses what the trainer's samples have no field for, or what its flags would undo."""
    if "advantage" in config.model_fields_set and config.advantage.function != _advantage_rule(args):
        raise ConfigError(
            f"advantage: this trainer computes advantages from the rewards, and by its flags they are not "
            f"{config.advantage.function}. Remove `advantage`, and choose with --advantage-estimator, "
            "--disable-grpo-std-normalization or --custom-reward-post-process-path."
        )
    mode = getattr(args, "pause_generation_mode", "abort")  # slime has no such flag, and aborts
    if config.routed_experts and mode != "abort":
        raise ConfigError(
            f"Routing replay needs --pause-generation-mode abort. With {mode}, a request outlasts an update, and its "
            "routed experts need not be those that its tokens were sampled with."
        )
    if len(config.teachers) > 1:
        raise ConfigError("This trainer takes the log-probs of one teacher. Remove the others from teachers.")
    if any(each.temperature != config.sampling.temperature for each in config.training_samplings):
        raise ConfigError("This trainer has one temperature, --rollout-temperature. Remove the prompt sets' own.")


def _advantage_rule(args: argparse.Namespace) -> str | None:
    """The built-in `advantage` that the trainer's flags amount to, if there is one."""
    by_group = getattr(args, "advantage_estimator", "grpo") in ("grpo", "gspo")
    if not by_group or getattr(args, "custom_reward_post_process_path", None):
        return None
    if not getattr(args, "rewards_normalization", True):
        return "none"
    return "normalized" if getattr(args, "grpo_std_normalization", True) else "mean"


def _overrides(args: argparse.Namespace, engine_urls: list[str]) -> list[str]:
    """The trainer's flags and engines, as key=value settings."""
    settings: dict[str, object] = {}
    for key, flag in _FLAGS.items():
        value = getattr(args, flag, None)
        if value is not None:
            settings[key] = value
    settings |= {"engine.kind": "sglang", "engine.urls": engine_urls, "engine.observe_only": True}
    if getattr(args, "use_rollout_routing_replay", False):
        settings["sampling.routed_experts"] = True
    if getattr(args, "colocate", False) or getattr(args, "offload_rollout", False):
        settings["batch.max_staleness"] = 0  # the engines have no memory while the trainer trains
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def _first_start(run_dir: Path | None, start: int) -> int:
    """Returns the `start_step` that the run first began with, which a resume must repeat. A new run stores `start`."""
    if not run_dir:
        return start
    file = run_dir / "start_rollout_id"
    with storage_errors(run_dir):
        if not (run_dir / "journal").exists():
            run_dir.mkdir(parents=True, exist_ok=True)
            file.write_text(str(start))
        return int(file.read_text())


def _engines_behind(router: str) -> list[str]:
    """Returns the URLs of the engines behind the trainer's router, which lists them under one of two routes."""
    try:
        urls = [worker["url"] for worker in _get(f"{router}/workers")["workers"]]
    except (rollout_service.ServiceUnavailable, LookupError):
        urls = _get(f"{router}/list_workers")["urls"]
    return list(dict.fromkeys(re.sub(r"@\d+$", "", url) for url in urls))  # data-parallel attention adds @RANK


def _get(url: str) -> dict[str, Any]:
    key = Keys.of(kinds()["sglang"]).api
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxies.open(request, timeout=_HTTP_TIMEOUT_SECONDS) as answer:
            return dict(json.load(answer))
    except (OSError, ValueError) as error:
        raise rollout_service.ServiceUnavailable(f"{url}: {describe(error)}") from None


@functools.cache
def _module(name: str) -> ModuleType:
    """Imports a module of Miles or of slime, whichever is running. They have the same ones."""
    package = "miles" if "miles" in sys.modules else "slime"
    return importlib.import_module(f"{package}.{name}")
