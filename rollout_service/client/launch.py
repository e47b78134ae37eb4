"""Starts a service from Python. It runs in a child process, so the trainer need not import Ray."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollout_service.client.link import Link
from rollout_service.client.sync import Client
from rollout_service.disk import temporary_folder
from rollout_service.errors import ServiceUnavailable, storage_errors
from rollout_service.protocol import Problem
from rollout_service.records import Status
from rollout_service.usercode import lifeline

REPORT_VARIABLE = "_ROLLOUT_SERVICE_REPORT"  # a private folder, where the child leaves its link and its last error
STOP_SECONDS = 30
_UNTIL_CLOSED = 10**9  # seconds


def launch(config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str) -> Client:
    """Starts a service, and returns its client once an engine is ready. Closing the client stops the service.

    `config` is a file or the settings themselves. Without `http.port`, a free port is taken.
    """
    # Only here, since a trainer that calls `connect` need not have their libraries.
    from rollout_service.config.loading import load_config
    from rollout_service.config.variables import without_launcher
    from rollout_service.usercode.loading import IMPORT_PATH_VARIABLE

    loaded = load_config(config, overrides)
    inherited = without_launcher(os.environ)
    if loaded.engine.gpus:
        inherited.pop("CUDA_VISIBLE_DEVICES", None)  # these are the trainer's
    settings = loaded.model_dump(mode="json", exclude_unset=True)
    settings["http"] = {"port": 0, "linger_seconds": _UNTIL_CLOSED, **settings.get("http", {})}
    settings["history"] = settings.get("history", True) or bool(loaded.history)  # null would mean the default
    with contextlib.ExitStack() as stack:
        with storage_errors(Path(tempfile.gettempdir())):
            folder = stack.enter_context(temporary_folder("rollout-launch-"))
            (folder / "config.json").write_bytes(msgspec.json.encode(settings))
        command = [sys.executable, "-P", "-m", "rollout_service.cli", "run", str(folder / "config.json"), "--quiet"]
        # So that the child finds the modules that this process would.
        import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        environment = {**inherited, REPORT_VARIABLE: str(folder), IMPORT_PATH_VARIABLE: import_path}
        process = lifeline.spawn(command, environment)
        stack.callback(_stop, process)
        while not (folder / "address").exists():
            _check_alive(process, folder)
            time.sleep(0.05)
        link = Link((folder / "address").read_text(), None, reconnect_seconds=60)
        link.check_alive = lambda: _check_alive(process, folder)
        link.get("/v1/status", Status)
        return Client(link, stack.pop_all().close)


def report(name: str, content: bytes) -> None:
    """Leaves a file for the process that called `launch`, if one did. Raises `StorageError`."""
    if folder := os.environ.get(REPORT_VARIABLE):
        with storage_errors(Path(folder)):
            Path(folder, "draft").write_bytes(content)
            Path(folder, "draft").replace(Path(folder, name))


def _check_alive(process: subprocess.Popen[bytes], folder: Path) -> None:
    ended = process.poll() is not None  # first, so that an error which it leaves as it ends is seen
    if (folder / "error").exists():
        raise msgspec.json.decode((folder / "error").read_bytes(), type=Problem).exception()
    if ended:
        raise ServiceUnavailable(f"The service {lifeline.how_it_ended(process.returncode)}.")


def _stop(process: lifeline.Supervised) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    lifeline.kill(process)
