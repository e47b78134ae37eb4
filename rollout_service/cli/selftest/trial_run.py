"""One service, driven through the client that trainers use."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rollout_service.client.launch import launch
from rollout_service.client.link import Link
from rollout_service.client.sync import WeightSource
from rollout_service.config.schema import Config
from rollout_service.engines.server_process import QUOTED_CHARACTERS, QUOTED_LINES
from rollout_service.errors import EngineFailed, shorten
from rollout_service.records import Sample
from rollout_service.server.overview import Overview

_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 10
_STDERR = 2


class TrialRun:
    """Making one returns once an engine is ready. Its run folder and its logs are in `folder`."""

    def __init__(self, config: Config, folder: Path) -> None:
        folder.mkdir(parents=True)
        with _stderr_to(folder / "service.log"):  # the service inherits it, and would repeat each error there
            kept = {"run_dir": str(folder), "temporary": False}
            self.client = launch(config.model_dump(mode="json", exclude_unset=True) | kept)
        self._link = Link(self.client.url, None, _RECONNECT_SECONDS)
        self._step = 0
        self.version = 0

    def update(self, weights: WeightSource) -> None:
        """Sends the next version."""
        self.client.batch(self._step)  # a version counts the batches trained on
        self.client.update_weights(weights, version=self.version + 1)
        self.version += 1

    def fresh_samples(self) -> list[Sample]:
        """A batch that is begun now, with every engine on the current version."""
        self.client.batch(self._step)
        self._wait_for_engines()
        self.client.ack(self._step)
        self._step += 1
        samples = self.client.batch(self._step).samples
        self._wait_for_engines()  # the others make up for an engine that dies
        versions = {int(version) for sample in samples for version in sample.versions}
        if versions != {self.version}:
            raise EngineFailed(f"The tokens have the versions {sorted(versions)}, where {self.version} is due.")
        return samples

    def _wait_for_engines(self) -> None:
        """`launch` and `update_weights` wait for only one, and a run goes on without those that fail."""
        self.client.status()  # which brings the overview up to date
        while True:
            overview = self._link.get("/page/overview", Overview)
            if overview.label == "failed":
                raise EngineFailed(overview.cause)
            assert overview.figures
            engines = overview.figures.engines
            for engine in engines:
                if engine.state in ("dead", "needs_weights"):
                    raise EngineFailed(f"Engine {engine.number} does not serve version {self.version}: {engine.cause}")
            serving = all(engine.state in ("serving", "slow") for engine in engines)
            if serving and overview.figures.version == self.version:
                return
            time.sleep(_POLL_SECONDS)


def end_of_log(folder: Path) -> str:
    """Of the first of a run's logs that has a traceback. The service may know only that a connection was lost."""
    for log in sorted(folder.rglob("*.log")):
        text = log.read_text(errors="replace")
        if "Traceback (most recent call last)" in text:
            last_lines = [shorten(line, QUOTED_CHARACTERS) for line in text.splitlines()[-QUOTED_LINES:]]
            return "\n".join([f"{log.name} ends:", *last_lines])
    return ""


@contextlib.contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    original = os.dup(_STDERR)
    with path.open("w") as file:
        os.dup2(file.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
