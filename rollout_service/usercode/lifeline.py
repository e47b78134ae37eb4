"""Starts a command so that it, and all that it starts, dies with this process, even on SIGKILL.

The child gets a process group of its own, with a shell in it that reads from a pipe. Only this process holds
the other end, so the read ends when this process does, and the shell then kills the group.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# The watcher keeps the pipe as descriptor 3 and ignores SIGTERM. The command takes over the first shell and its pid.
_WATCHER = 'exec 3<&0 <"$1"; shift; (trap "" TERM; read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'
# It lets the killed processes end before it removes their folder.
_CLEANER = 'read _; folder=$1; shift; kill -9 "$@" 2>/dev/null; sleep 2; chmod -R u+rwX "$folder"; rm -rf "$folder"'
_SHELL_NAME = "rollout-service-lifeline"  # the scripts' $0, as `ps` shows it
FIRST_FREE_DESCRIPTOR = 10  # for `pass_fds`, since the shell uses lower ones itself
REAP_SECONDS = 1  # bounded, since `kill` blocks its caller


def spawn(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdout: int | None = None,
    stderr: int | None = None,
    *,
    stdin: str | Path = os.devnull,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Starts the command in a process group that ends with this process, or with `kill`."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER, _SHELL_NAME, stdin, *command],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=env,
        cwd=cwd,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def clean_up_after_us(pids: Sequence[int], folder: str) -> subprocess.Popen[bytes]:
    """For what cannot be started through `spawn`: if this process dies, these are killed and the folder removed."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _CLEANER, _SHELL_NAME, folder, *map(str, pids)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kills the whole group of a process that this module started. It may be called again."""
    assert process.stdin
    if not process.stdin.closed:  # until then the watcher keeps the group's id from being reused
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(REAP_SECONDS)


def how_it_ended(code: int | None) -> str:
    """A return code in words, to follow the name of the process."""
    if code is not None and code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
