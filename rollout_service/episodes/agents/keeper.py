"""The process that stands between a worker and one episode's agent.

It keeps the end of the agent's output, and ends all that the agent started: when the agent exits, when the worker
hangs up, and when the worker dies.
"""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from msgspec import Struct

from rollout_service import wire
from rollout_service.disk import memory_file
from rollout_service.usercode.keeper import Keeper

LOG_BYTES = 2**16  # of one episode's output: the last
STOP_SECONDS = 2  # between SIGTERM and SIGKILL, for an agent to clean up, such as to remove a container
TICKET_BYTES = 16


class Ending(Struct):
    """The keeper's only message."""

    code: int  # as `subprocess` gives it
    result: bytes  # what `run` returned, if it did
    log: bytes


def keep(port: int, ticket: bytes, run: Callable[[], bytes]) -> NoReturn:
    """Call it in a process of its own. It waits for the worker's word, and calls `run` in a further one."""
    try:
        os.setsid()
        with socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(ticket)
            if link.recv(1):
                link.sendall(wire.encode(_watch(link, run)))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


def _watch(link: socket.socket, run: Callable[[], bytes]) -> Ending:
    output, agents_output = os.pipe()
    os.set_blocking(output, False)
    log = bytearray()

    def read_output() -> None:
        with contextlib.suppress(BlockingIOError):
            log.extend(os.read(output, LOG_BYTES))
            del log[:-LOG_BYTES]

    keeper = Keeper(link)
    keeper.on_readable(output, read_output)
    with memory_file() as result:
        if keeper.fork():
            _be_the_agent(run, agents_output, result.fileno())
        code = keeper.watch(STOP_SECONDS)
        read_output()
        result.seek(0)
        return Ending(code, result.read(), bytes(log))


def _be_the_agent(run: Callable[[], bytes], output: int, result: int) -> NoReturn:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        returned = run()
        with open(result, "wb") as file:
            file.write(returned)
        sys.stdout.flush()
        os._exit(0)
    finally:
        os._exit(1)
