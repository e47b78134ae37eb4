"""Passes the history's steps and evaluations on to TensorBoard and Weights & Biases."""

import importlib.util
import logging
import secrets
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from rollout_service.config.schema import Config, WandbConfig
from rollout_service.disk import replacing
from rollout_service.errors import ConfigError, describe
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.tables import EVALUATION_SCHEMA, STEP_SCHEMA, read_table
from rollout_service.records import EVALUATION_COUNTS, Metrics

_log = logging.getLogger(__name__)


class _Progress(Struct):
    """How much of the history one logger has been given, so that a resumed run neither repeats nor skips a row."""

    run_id: str
    steps: int = 0  # rows
    evaluated_at: float = 0.0  # since an evaluation may replace an earlier row


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder))

    def log(self, section: str, step: int, metrics: Metrics, time: float) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": f"{section}/{name}", "simple_value": value} for name, value in metrics.items()]
        self._writer.add_event(Event(wall_time=time, step=step, summary={"value": values}))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: WandbConfig, run_dir: Path, run_id: str) -> None:
        import wandb

        quiet = wandb.Settings(console="off", x_disable_stats=True)
        self._run = wandb.init(**config.model_dump(), id=run_id, resume="allow", dir=run_dir, settings=quiet)
        for section in ("rollout", "evaluation"):  # W&B's own step can never go back, as ours does in a rewind
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/step")

    def log(self, section: str, step: int, metrics: Metrics, time: float) -> None:
        self._run.log({f"{section}/{name}": value for name, value in (metrics | {"step": step}).items()})

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._run.finish()


def check_loggers(config: Config) -> None:
    """Raises `ConfigError` if the config names a logger whose package is not installed."""
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise ConfigError(f"{name}: this setting needs its package: pip install {name}")


class Loggers:
    """The loggers that the config names. One that fails in mid-run is left out until the service restarts."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        self._folder = HistoryFolder(run_dir)
        self._loggers: dict[str, _TensorBoard | _Wandb] = {}
        self._progress: dict[str, _Progress] = {}
        self._revision: str | None = None
        if (config.tensorboard or config.wandb) and self._folder.logged.exists():
            with self._folder.errors():
                self._progress = msgspec.json.decode(self._folder.logged.read_bytes(), type=dict[str, _Progress])
        for name in ("tensorboard", "wandb"):
            if setting := getattr(config, name):
                run_id = self._progress.setdefault(name, _Progress(secrets.token_hex(4))).run_id
                try:
                    self._loggers[name] = _Wandb(setting, run_dir, run_id) if name == "wandb" else _TensorBoard(setting)
                except Exception as error:
                    raise ConfigError(f"{name}: it could not be started: {describe(error)}") from None

    def catch_up(self) -> None:
        if not self._loggers or self._revision == (revision := self._folder.revision()):
            return
        self._revision = revision
        with self._folder.errors():
            steps = read_table(self._folder.steps, STEP_SCHEMA)
            evaluations = read_table(self._folder.evaluations, EVALUATION_SCHEMA)
        for name, logger in list(self._loggers.items()):
            try:
                _feed(logger, self._progress[name], steps, evaluations)
            except Exception as error:
                _log.warning("Logging to %s has stopped: %s", name, describe(error))
                del self._loggers[name]
        with self._folder.errors(), replacing(self._folder.logged) as draft:
            draft.write_bytes(msgspec.json.encode(self._progress))

    def close(self) -> None:
        for logger in self._loggers.values():
            logger.close()


def _feed(logger: _TensorBoard | _Wandb, progress: _Progress, steps: pa.Table, evaluations: pa.Table) -> None:
    for row in steps.slice(progress.steps).to_pylist():
        logger.log("rollout", row["step"], _numbers(row), row["time"].timestamp())
        progress.steps += 1
    for row in [row for row in evaluations.to_pylist() if row["time"].timestamp() > progress.evaluated_at]:
        progress.evaluated_at = row["time"].timestamp()
        counts = {name: float(row[name]) for name in EVALUATION_COUNTS if row[name] is not None}
        metrics = {f"{row['name']}/{name}": value for name, value in (_numbers(row) | counts).items()}
        logger.log("evaluation", row["version"], metrics, progress.evaluated_at)
    logger.flush()


def _numbers(row: dict[str, Any]) -> Metrics:
    """Returns a row's metrics, which are its columns of floats."""
    return {name: value for name, value in row.items() if isinstance(value, float)}
