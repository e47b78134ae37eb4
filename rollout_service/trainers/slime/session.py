"""Runs a service for slime or Miles, and keeps it in step with the weights of their engines.

They start and update their engines themselves, so the service only observes them. A label counts the trainer's pushes
since it last started, and the first push is the weights that it started from.
"""

import argparse
import atexit
import itertools
import os
from pathlib import Path

import rollout_service
from rollout_service import ConfigError, Label
from rollout_service.errors import storage_errors
from rollout_service.records import EVALUATION_COUNTS, Metrics, unscored_reward
from rollout_service.trainers.slime.flags import check_top_p, config_for
from rollout_service.trainers.slime.images import check_positions
from rollout_service.trainers.slime.layout import layout_for
from rollout_service.trainers.slime.router import engines_behind, label_at

CONFIG_VARIABLE = "ROLLOUT_SERVICE_CONFIG"


class TrainerSession:
    """The service of one trainer, from its first rollout until it exits."""

    def __init__(self, args: argparse.Namespace, rollout_id: int) -> None:
        path = os.environ.get(CONFIG_VARIABLE)
        if not path:
            raise ConfigError(f"Set {CONFIG_VARIABLE} to the service's config, in the Ray job's runtime environment.")
        check_top_p(args)
        self._args = args
        self._urls = engines_behind(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")
        start: int | None = getattr(args, "start_rollout_id", None)
        self._start = rollout_id if start is None else start  # the step at which this trainer began
        self._next = self._start  # the step after the last that it fetched
        self._config, overrides = config_for(args, path, self._urls)
        self.layout = layout_for(args, self._config)
        self.teacher_column = next((teacher.column for teacher in self._config.teachers), None)
        start_step = _first_start(self._config.run_dir, self._start)
        self.client = rollout_service.launch(path, *overrides, f"start_step={start_step}")
        atexit.register(self.client.close)
        if self.client.status().images:
            check_positions(args)
        # Labels begin again at 1, so whatever an earlier trainer's labels stood for must go.
        label, version = self._weights()
        self.client.rewind(version, label)

    def batch(self, rollout_id: int) -> rollout_service.Batch:
        """Tells the service of the engines' weights, acknowledges the step before, and returns this step's batch."""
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
        label = label_at(self._urls[0])
        if not label.isdecimal():
            raise ConfigError(f"The engines' weight_version is {label!r}, not a count of the trainer's pushes.")
        # An asynchronous trainer pushes at each multiple of its interval. A synchronous one is always up to date.
        interval = getattr(self._args, "update_weights_interval", None) or 1
        later_pushes = int(label) - 1
        pushed_at = (self._start // interval + later_pushes) * interval
        return Label(label), min(max(pushed_at, self._start), self._next)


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
