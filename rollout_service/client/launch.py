"""Starts a service from Python. It runs in a child process, so the trainer need not import Ray."""

import contextlib
import json
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollout_service.client.link import Link
from rollout_service.client.sync import Client
from rollout_service.config.variables import IMPORT_PATH_VARIABLE, without_launcher
from rollout_service.disk import temporary_folder
from rollout_service.errors import ConfigError, ServiceUnavailable, shorten, storage_errors
from rollout_service.installation import check_interpreter, why_unavailable
from rollout_service.protocol import Problem
from rollout_service.records import Status
from rollout_service.usercode import lifeline

REPORT_VARIABLE = "_ROLLOUT_SERVICE_REPORT"  # a private folder, where the child leaves its link and its last error
STOP_SECONDS = 30
_REQUEST = "request.json"  # in that folder: the config and its overrides

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def launch(config: ConfigSource, *overrides: str, python: str | os.PathLike[str] | None = None) -> Client:
    """Starts a service, and returns its client once an engine is ready. Closing the client stops the service.

    `config` is a file or the settings themselves. Without `http.port`, a free port is taken. `python` is the
    interpreter of another environment to run the service in.
    """
    # So that the child finds the modules that this process would.
    import_path = [os.path.abspath(entry) for entry in sys.path]
    if python:
        python = os.path.expanduser(python)
        check_interpreter(python)
        # Installed libraries were built for this environment's versions, and could break the other's.
        installed = {sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()}
        import_path = [entry for entry in import_path if not any(map(Path(entry).is_relative_to, installed))]
    elif lack := why_unavailable("Without `python`, launch"):
        raise ConfigError(lack)
    request = _encoded(config, overrides)
    with contextlib.ExitStack() as stack:
        with storage_errors(Path(tempfile.gettempdir())):
            folder = stack.enter_context(temporary_folder("rollout-launch-"))
            (folder / _REQUEST).write_text(request)
        ours = {REPORT_VARIABLE: str(folder), IMPORT_PATH_VARIABLE: os.pathsep.join(import_path)}
        command = [os.fspath(python or sys.executable), "-P", "-m", "rollout_service.cli.launched"]
        process = lifeline.spawn(command, without_launcher(os.environ) | ours)
        stack.callback(_stop, process)
        while not (folder / "address").exists():
            _check_alive(process, folder)
            time.sleep(0.05)
        link = Link((folder / "address").read_text(), None, reconnect_seconds=60)
        link.check_alive = lambda: _check_alive(process, folder)
        link.get("/v1/status", Status)
        return Client(link, stack.pop_all().close)


def read_request(folder: Path) -> tuple[ConfigSource, list[str]]:
    """Returns, in the child, the config and the overrides that `launch` was given."""
    config, overrides = json.loads((folder / _REQUEST).read_text())
    return config, overrides


def report(name: str, content: bytes) -> None:
    """Leaves a file for the process that called `launch`, if one did. Raises `StorageError`."""
    if folder := os.environ.get(REPORT_VARIABLE):
        with storage_errors(Path(folder)):
            Path(folder, "draft").write_bytes(content)
            Path(folder, "draft").replace(Path(folder, name))


def _encoded(config: ConfigSource, overrides: Sequence[str]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Sequence | Set):
            return list(value)
        raise ConfigError(
            f"Settings must be plain values, such as numbers and text, and not {shorten(repr(value), 80)}."
        )

    return json.dumps([config, overrides], default=plain)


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
