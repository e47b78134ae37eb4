"""The program of a pool's process. A sync job runs on its main thread, one call at a time; async calls overlap."""

import asyncio
import contextvars
import inspect
import os
import pkgutil
import socket
import sys
import time
from collections.abc import Coroutine, Iterator
from typing import NamedTuple

from rollout_service import clock, wire
from rollout_service.errors import ConfigError, encodable
from rollout_service.usercode.guards import ForkGuard, MarkingLoop, present_call, receive_mark
from rollout_service.usercode.job import (
    HEADER,
    SAME_ROW,
    SPARE_DAEMONS,
    Assignment,
    Job,
    JobLoader,
    LoadReport,
    Outcome,
    frame,
    outcome_of,
)
from rollout_service.usercode.lifeline import fork_under_keeper

READ_BUFFER_BYTES = 2**18


class _ReceivedCall(NamedTuple):
    number: int
    payload: bytes
    row: bytes
    begin_by: float


def main() -> None:
    lifeline = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    fork_under_keeper(lifeline, adopts=SPARE_DAEMONS not in sys.argv).close()
    del sys.argv[1:]  # users' code may parse it
    link = socket.socket(fileno=os.dup(1))  # the pool gives its socket as our standard output
    os.dup2(2, 1)  # what users' code prints must not reach the link
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # or a kill would lose the last lines
    os.register_at_fork(after_in_child=lambda: _let_go_of(link))
    mark = receive_mark(link)
    calls = _receive(link)
    first = next(calls)
    assignment = wire.decode(first.payload, Assignment)
    sys.path += assignment.import_path
    load: JobLoader = pkgutil.resolve_name(assignment.loader)
    try:
        with ForkGuard():
            job = load(**assignment.arguments)
    except ConfigError as error:
        _reply(link, first, Outcome(LoadReport(refusal=encodable(str(error)))))
        return
    _reply(link, first, Outcome(LoadReport(is_async=job.is_async, traits=job.traits)))
    if job.is_async:
        _run_to_end(_serve_async(job, link, assignment.timeout), mark)
    else:
        for call in calls:
            _reply(link, call, _run(job, call, mark))


def _run_to_end(work: Coroutine[None, None, object], mark: memoryview) -> object:
    with asyncio.Runner(loop_factory=lambda: MarkingLoop(mark)) as runner:
        return runner.run(work)


def _let_go_of(link: socket.socket) -> None:
    """Closes a fork's copy of the link, which would otherwise hide this process's death from the pool."""
    if link.fileno() >= 0:
        os.close(link.detach())


def _receive(link: socket.socket) -> Iterator[_ReceivedCall]:
    """Yields the calls as they come, and exits when the pool hangs up."""
    stream = link.makefile("rb", READ_BUFFER_BYTES)
    row = b""
    while True:
        header = stream.read(HEADER.size)
        if len(header) < HEADER.size:
            sys.exit(0)
        number, payload_size, row_size, begin_by = HEADER.unpack(header)
        payload = stream.read(payload_size)
        if row_size != SAME_ROW:
            row = stream.read(row_size)
        yield _ReceivedCall(number=number, payload=payload, row=row, begin_by=begin_by)


def _reply(link: socket.socket, call: _ReceivedCall, outcome: Outcome) -> None:
    link.sendall(frame(call.number, wire.encode(outcome)))


def _run(job: Job, call: _ReceivedCall, mark: memoryview) -> Outcome:
    began = time.monotonic()
    if began >= call.begin_by:  # the pool may have given it to another process already
        return Outcome(begun=False)
    try:
        with ForkGuard():
            result = job(call.payload, call.row)
        if inspect.iscoroutine(result):  # such as from a plain decorator around an async function
            result = _run_to_end(result, mark)
        outcome = Outcome(result)
    except BaseException as error:  # users' code may call sys.exit
        outcome = outcome_of(error)
    outcome.seconds = time.monotonic() - began
    return outcome


async def _serve_async(job: Job, link: socket.socket, timeout: float) -> None:
    reader, writer = await asyncio.open_connection(sock=link)

    async def answer(number: int, payload: bytes, row: bytes) -> None:
        try:
            async with clock.timeout(timeout) as deadline:
                with ForkGuard():
                    reply = wire.encode(Outcome(await job(payload, row)))
        except BaseException as error:
            reply = wire.encode(_overdue(error, timeout) if deadline.expired() else outcome_of(error))
        writer.write(frame(number, reply))

    row = b""
    async with asyncio.TaskGroup() as calls:
        while True:
            number, payload_size, row_size, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
            payload = await reader.readexactly(payload_size)
            if row_size != SAME_ROW:
                row = await reader.readexactly(row_size)
            context = contextvars.copy_context()
            context.run(present_call.set, number)
            calls.create_task(answer(number, payload, row), context=context)


def _overdue(error: BaseException, timeout: float) -> Outcome:
    """Describes a call that timed out, with any note that the job added about what it was waiting for."""
    notes = getattr(error.__cause__, "__notes__", [])
    return Outcome(error=encodable(", ".join([f"did not return within {timeout:g} s", *notes])), misstep="timeout")


if __name__ == "__main__":
    main()
