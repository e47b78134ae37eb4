"""Runs commands in one episode's workspace. Any process may hold a `Workspace` of the same episode.

The episode's folder has `workspace`, `home` and `tmp`, which are all that its commands can write to, and a folder named
after the episode's phase, with a file for each command that has not ended.
"""

import contextlib
import os
import re
import secrets
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from msgspec import Struct

from rollout_service import clock
from rollout_service.errors import InfrastructureError, encodable
from rollout_service.sandbox import bubblewrap, hogs
from rollout_service.usercode import lifeline
from rollout_service.usercode.variables import without_secrets

OUTPUT_BYTES = 2**20  # of each of a command's two streams: the last
STOP_SECONDS = 1.5  # between SIGTERM and SIGKILL, in which `docker run` can stop its container
WRITABLE = ("workspace", "home", "tmp")
_POLL_SECONDS = 0.1
# A sandbox's own failure has an exit code too, so a shell inside it says that the command is about to begin.
_BEGUN = b"rollout-service-begun\n"
_ANNOUNCED = ("/bin/sh", "-c", f'echo {_BEGUN.decode().strip()} >&2; exec "$@"', "sh")
_PIPED = ("/bin/sh", "-c", 'cat | "$@"', "sh")
# These would lead a command back to the service's own folders.
_OF_THE_HOST = re.compile(r"(XDG|RAY|_ROLLOUT)_.*|OLDPWD|TMPDIR|TE?MP")


class Confinement(Struct, frozen=True, kw_only=True):
    """How commands are confined: by bubblewrap if there are `mounts`, or else by the `prefix`, which may be empty."""

    mounts: list[str] | None = None
    prefix: list[str] = []
    network: bool = True
    secrets: list[str] = []  # the names of those that commands may have

    def code_of(self, returned: int) -> int:
        """Converts a sandbox's exit code, in which a signal is 128 plus its number, to the form of `subprocess`."""
        is_confined = self.mounts is not None or self.prefix
        return 128 - returned if is_confined and returned - 128 in signal.valid_signals() else returned


class WorkspaceSpec(Struct, frozen=True):
    """The plain data from which any process can make an episode's `Workspace`."""

    folder: str
    confinement: Confinement
    phase: str = "playing"  # or "verifying"


class Workspace:
    """An episode's own folder, `path`, and the sandbox around it."""

    def __init__(self, spec: WorkspaceSpec, variables: Mapping[str, str] = {}, port: int | None = None) -> None:
        """Opens a workspace whose commands get these further variables, and reach this port even without a network."""
        self.spec = spec
        self.variables = variables
        self.port = port
        self.path = Path(spec.folder, "workspace")

    def run(
        self, command: str | Sequence[str], *, input: str = "", timeout: float | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs a list of words, or a line of bash, in the sandbox. All that it has started ends with it.

        The result has the last MiB of each output. Raises `subprocess.TimeoutExpired`, with the output so far, or
        `InfrastructureError` if the sandbox did not start.
        """
        words = ["bash", "-c", command] if isinstance(command, str) else list(map(os.fspath, command))
        with started(self, [*_ANNOUNCED, *words], input=input, output=subprocess.PIPE) as process:
            stdout, stderr, has_begun = _outputs_of(process, timeout)
            if process.poll() is None:
                raise subprocess.TimeoutExpired(command, timeout or 0, stdout, stderr)
        if not has_begun and process.returncode >= 0:
            raise InfrastructureError(f"the sandbox did not start: {(stdout + stderr).strip()[-300:]}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def command_line(workspace: Workspace, words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the words and variables that run a command in the sandbox, from `workspace.path`."""
    folder = Path(workspace.spec.folder)
    confinement = workspace.spec.confinement
    for name in WRITABLE:  # an earlier command may have locked one, or without a sandbox removed it
        (folder / name).mkdir(exist_ok=True)
        (folder / name).chmod(0o700)
    inherited = without_secrets(confinement.secrets)
    variables = {name: value for name, value in inherited.items() if not _OF_THE_HOST.fullmatch(name)}
    own = {name: inherited[name] for name in confinement.secrets if name in inherited} | dict(workspace.variables)
    if confinement.mounts is not None:
        variables |= {"HOME": bubblewrap.HOME, "PWD": bubblewrap.WORKSPACE} | own
        arguments = bubblewrap.arguments(folder, confinement.mounts, network=confinement.network)
        return [bubblewrap.PROGRAM, *arguments, "--", *words], variables
    variables |= {"HOME": str(folder / "home"), "PWD": str(workspace.path), "TMPDIR": str(folder / "tmp")} | own
    (folder / "env").write_text("".join(f"{name}={value}\n" for name, value in own.items()))
    prefix = confinement.prefix
    for name, path in (("workspace", workspace.path), ("home", folder / "home"), ("env_file", folder / "env")):
        prefix = [word.replace(f"{{{name}}}", str(path)) for word in prefix]
    return [*prefix, *words], variables


@contextlib.contextmanager
def started(
    workspace: Workspace, words: Sequence[str], *, input: str, output: int | None, piped: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in the sandbox until the block ends. Input that is `piped` cannot be read a second time."""
    running = Path(workspace.spec.folder, workspace.spec.phase)
    with contextlib.ExitStack() as stack:
        given = running / f"input-{secrets.token_hex(8)}"
        given.write_bytes(encodable(input).encode())
        stack.callback(given.unlink, missing_ok=True)
        inherited = []
        if workspace.port and not workspace.spec.confinement.network:
            listening, link = stack.enter_context(bubblewrap.relayed(workspace.port))
            inherited.append(link)
            words = [*listening, *words]
        line, variables = command_line(workspace, words)
        line = [*hogs.KILLED_FIRST, *(_PIPED if piped else ()), *line]
        process = lifeline.spawn(line, variables, output, output, cwd=workspace.path, stdin=given, pass_fds=inherited)
        stack.callback(_end, process)
        stack.enter_context(hogs.watched(process.pid, Path(workspace.spec.folder)))
        # Its start time tells it from a later process with the same id.
        mark = running / f"{process.pid}-{psutil.Process(process.pid).create_time()}"
        mark.touch()
        stack.callback(mark.unlink, missing_ok=True)
        yield process


def end_commands(folder: Path, phase: str) -> None:
    """Ends the commands that any process still runs in this phase of the episode. No further one can start."""
    with contextlib.suppress(FileNotFoundError):  # the phase is over, or never began
        (folder / phase).rename(folder / f"after-{phase}")
    for mark in folder.glob(f"after-{phase}/[0-9]*"):
        pid, _, began = mark.name.partition("-")
        with contextlib.suppress(psutil.Error):
            if abs((process := psutil.Process(int(pid))).create_time() - float(began)) < 1:
                _stop(process)


def _end(process: lifeline.Supervised) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            _stop(psutil.Process(process.pid))
    lifeline.kill(process)
    for stream in filter(None, (process.stdout, process.stderr)):
        stream.close()


def _stop(top: psutil.Process) -> None:
    """Sends SIGTERM to a command and all that it has started, and then SIGKILL."""
    below = top.children(recursive=True)
    # Bubblewrap would not pass the signal on, but kill the command at once.
    for process in below if top.name() == bubblewrap.PROGRAM else [top, *below]:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    with contextlib.suppress(psutil.Error):
        while top.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
    for process in [top, *below]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _outputs_of(process: subprocess.Popen[bytes], timeout: float | None) -> tuple[str, str, bool]:
    """Reads both output streams until the process exits or times out, and returns them and whether it began.

    It does not wait for the streams to close, since a daemon may hold them open.
    """
    assert process.stdout
    assert process.stderr
    outputs = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    began = clock.now()
    has_begun = False
    with selectors.PollSelector() as selector:
        for descriptor in outputs:
            selector.register(descriptor, selectors.EVENT_READ)
        while timeout is None or clock.now() - began < timeout:
            has_ended = process.poll() is not None
            for key, _ in selector.select(0 if has_ended else _POLL_SECONDS if selector.get_map() else 0.002):
                if not (data := os.read(key.fd, OUTPUT_BYTES)):
                    selector.unregister(key.fd)
                outputs[key.fd] += data
                if not has_begun and (has_begun := _BEGUN in outputs[key.fd]):
                    outputs[key.fd] = outputs[key.fd].replace(_BEGUN, b"", 1)
                del outputs[key.fd][:-OUTPUT_BYTES]
            if has_ended:
                break
    stdout, stderr = (output.decode(errors="replace") for output in outputs.values())
    return stdout, stderr, has_begun
