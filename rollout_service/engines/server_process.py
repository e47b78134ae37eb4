"""An engine's server as a child process: its command line, its environment and its log."""

import collections
import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rollout_service.config.engines.kinds import key_variables
from rollout_service.config.variables import without_launcher
from rollout_service.engines.api import KEY_VARIABLE, Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineUnusable
from rollout_service.errors import both_ends
from rollout_service.usercode import lifeline
from rollout_service.usercode.output import OutputLog

LOG_BYTES = 8 * 2**20
QUOTED_LINES = 8  # of the log, in the report of an exit
DIAGNOSED_LINES = 300
QUOTED_CHARACTERS = 250  # from each end of a line: an error's name comes first, and after a progress bar, last
# Above Ray's ports, and below the ephemeral ones, which connections take while a model loads.
_PORTS = range(20000, 32000)
_FOR_BROADCASTS = {
    "TORCH_DIST_USE_NCCL2": "0",  # both sides of a transfer must use the same of torch's two NCCL backends
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # a trainer that dies in a broadcast ends the group, and not the engine
}


@dataclass(frozen=True, kw_only=True)
class ServerCommand:
    """How a server is started: `python -m module --port port --flag value ...`. It must listen on 127.0.0.1."""

    module: str
    port: int  # from `free_ports`
    flags: Mapping[str, object]  # True is a flag without a value, and False or None leaves it out
    environment: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    key_variable: str = KEY_VARIABLE  # gives the server its key, which a command line would show
    key_on_every_route: bool = False  # and not only on those that `Api.control` calls
    scratch_file: Path | None = None  # to remove after the server
    package: str = ""  # that the interpreter may lack. Our extra that installs it has the same name
    diagnose: Callable[[str], str | None] | None = None  # finds the cause of an exit in the end of the log


class ServerProcess:
    """A running server, with a random key. It starts when this object is made, and cannot outlive this process."""

    def __init__(self, command: ServerCommand, spec: EngineSpec, log: Path) -> None:
        self.url = f"http://127.0.0.1:{command.port}"
        key = secrets.token_hex(24)
        self.keys = Keys(api=key if command.key_on_every_route else None, admin=key)
        self._command = command
        self._log = log
        self._last_lines: collections.deque[str] = collections.deque(maxlen=DIAGNOSED_LINES)
        self.python = _interpreter(spec.config.engine.interpreter or sys.executable)
        self.environment = _environment(command, spec, self.python)
        words = [self.python, "-m", command.module]
        for name, value in {"port": command.port, **command.flags}.items():
            words += _flag(name, value)
        environment = self.environment | {command.key_variable: key}
        self._process = lifeline.spawn(words, environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._logging = threading.Thread(target=self._copy_output, daemon=True)
        self._logging.start()

    @property
    def exit_code(self) -> int | None:
        """The server's exit code: None while it runs, and negative if a signal ended it."""
        return self._process.poll()

    def exit_report(self) -> str:
        """Says how a server that has exited ended, with the last lines of its log."""
        self.kill()  # its children would keep the log open
        self._logging.join(1)
        report = f"the server {lifeline.how_it_ended(self.exit_code)}. Its log is {self._log}"
        if lines := list(self._last_lines):
            report += f", and ends:\n{''.join(lines[-QUOTED_LINES:]).rstrip()}"
        if self._command.diagnose and (cause := self._command.diagnose("".join(lines))):
            report += f"\n{cause}"
        if (package := self._command.package) and f"No module named '{package}'" in report:
            report += f"\nInstall rollout-service[{package}], or set engine.python to an interpreter that has it"
        return report

    def kill(self) -> None:
        lifeline.kill(self._process)
        if self._command.scratch_file:
            self._command.scratch_file.unlink(missing_ok=True)

    def _copy_output(self) -> None:
        assert self._process.stdout
        log = OutputLog(self._log, LOG_BYTES)
        for data in self._process.stdout:
            line = self.keys.scrub(data.decode(errors="replace"))
            self._last_lines.append(both_ends(line, QUOTED_CHARACTERS))
            log.write(f"{line.rstrip()}\n")
        log.close()


def free_ports(count: int = 1) -> int:
    """Returns the first of so many free ports in a row."""
    while True:
        first = secrets.choice(_PORTS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def _interpreter(python: str) -> str:
    found = shutil.which(os.path.expanduser(python))
    if not found:
        raise EngineUnusable(f"engine.python: there is no interpreter {python}")
    return os.path.abspath(found)


def _is_our_interpreter(python: str) -> bool:
    """Whether `python` runs this process. Virtual environments link to one file, so the folder counts too."""
    same_folder = os.path.samefile(os.path.dirname(python), os.path.dirname(sys.executable))
    return same_folder and os.path.samefile(python, sys.executable)


def _flag(name: str, value: object) -> list[str]:
    if value is None or isinstance(value, bool):
        return [f"--{name}"] if value else []
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]


def _environment(command: ServerCommand, spec: EngineSpec, python: str) -> dict[str, str]:
    variables: dict[str, str | None] = {**without_launcher(os.environ)}
    if not _is_our_interpreter(python):  # it would import packages that were built for ours
        variables |= {"PYTHONPATH": None, "PYTHONHOME": None}
    variables |= dict.fromkeys(key_variables())  # they are for attached servers
    variables["PYTHONDONTWRITEBYTECODE"] = None  # bytecode makes a restart faster
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
    if not spec.gpus:
        # Half the cores: OpenMP threads collapse when anything else wants theirs.
        variables["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // 2 // spec.config.engine.replicas, 1))
        variables["TORCHDYNAMO_DISABLE"] = "1"
        variables.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    elif spec.config.engine.makes_tokens:  # these kinds take tensors by NCCL
        variables |= _FOR_BROADCASTS
        variables.setdefault("NCCL_CUMEM_ENABLE", "0")  # the trainer must have the same
    variables |= command.environment
    return {name: value for name, value in variables.items() if value is not None}
