"""Starts a command so that it, and all that it starts, dies with this process, even on SIGKILL.

The child gets a process group of its own, with a shell in it that reads from a pipe. Only this process holds
the other end, so the read ends when this process does, and the shell then kills the group.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

_WATCHER = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def spawn(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdout: int | None = None,
    stderr: int | None = None,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER, "rollout-service-lifeline", *command],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=env,
        start_new_session=True,
    )


def clean_up_after_us(pids: Sequence[int], folder: str) -> subprocess.Popen[bytes]:
    """For what cannot be started through `spawn`: if this process dies, these are killed and the folder removed."""
    script = 'read _; folder=$1; shift; kill -9 "$@" 2>/dev/null; sleep 2; rm -rf "$folder"'
    command = ["/bin/sh", "-c", script, "rollout-service-lifeline", folder, *map(str, pids)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


def kill(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    if not process.stdin.closed:  # until then the watcher keeps the group's id from being reused
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)


def how_it_ended(code: int | None) -> str:
    if code is not None and code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
