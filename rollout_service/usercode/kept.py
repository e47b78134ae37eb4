"""How a pool's process is started under a keeper, and ended through it.

The keeper's standard input is a socket. It ends the process when the pool hangs up or dies, and answers with the
return code.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from rollout_service.usercode.keeper import Keeper
from rollout_service.usercode.lifeline import REAP_SECONDS
from rollout_service.usercode.output import OutputLog

# A shell stays between us and the keeper, because Ray kills an actor's own children when it ends the actor.
_SHELL = ["/bin/sh", "-c", '"$@"; exit', "rollout-service-keeper"]
_SPARE_DAEMONS = "--spare-daemons"


class KeptProcess:
    """The pool's side. It starts at once, with `link` as its standard output. Without a `log`, it prints as we do."""

    def __init__(
        self, link: socket.socket, log: OutputLog | None, *, variables: Mapping[str, str], spare_daemons: bool
    ) -> None:
        # With -P, files in the working directory cannot shadow the modules that the child itself imports.
        command = [*_SHELL, sys.executable, "-P", "-m", "rollout_service.usercode.child"]
        if spare_daemons:
            command.append(_SPARE_DAEMONS)
        self._keeper, theirs = socket.socketpair()
        with theirs:
            self._shell = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=link.fileno(),
                stderr=subprocess.PIPE if log else None,
                env=variables,
                start_new_session=True,
            )
        if log and self._shell.stderr:
            log.follow(self._shell.stderr)

    def kill(self) -> int | None:
        """Ends it and all that it started. Gives its return code, unless that takes long."""
        with self._keeper:
            self._keeper.settimeout(REAP_SECONDS)
            with contextlib.suppress(OSError):
                self._keeper.shutdown(socket.SHUT_WR)
            try:
                code = self._keeper.recv(16)
            except TimeoutError:
                return None  # the keeper goes on by itself
        with contextlib.suppress(ProcessLookupError, PermissionError):  # in case the keeper itself was killed
            os.killpg(self._shell.pid, signal.SIGKILL)
        status = self._shell.wait()
        if code:
            return int(code)
        return 128 - status if status > 128 else status  # a shell adds 128 to its command's signal


def fork_under_keeper() -> None:
    """The process's side. It returns in a fork, and the process that called it stays behind as the keeper."""
    pool = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    keeper = Keeper(pool)
    if keeper.fork(adopts=_SPARE_DAEMONS not in sys.argv):
        del sys.argv[1:]  # users' code may parse it
        return
    try:
        pool.sendall(b"%d" % keeper.watch())
    finally:
        os.killpg(0, signal.SIGKILL)
