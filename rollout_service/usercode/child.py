"""A sandbox's process. Sync functions run on its main thread, one call at a time; async ones run side by side."""

import asyncio
import inspect
import os
import socket
import sys
import time
from typing import Any, Protocol

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.environments.job import EnvironmentJob
from rollout_service.errors import ConfigError, describe
from rollout_service.rewards.jobs import FilterJob, RewardJob
from rollout_service.usercode.calls import HEADER, SAME_ROW, Assignment, JobError, Outcome, Traits, frame


class Job(Protocol):
    traits: Traits

    def __call__(self, payload: bytes, row: bytes, /) -> Any: ...


def _job_for(assignment: Assignment) -> Job:
    config = Config.model_validate_json(assignment.config)
    if assignment.job == "reward":
        job = RewardJob(config, assignment.index)
        job.warm_up()
        return job
    return FilterJob(config) if assignment.job == "filters" else EnvironmentJob(config)


def _failure(error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, JobError) else f"raised {describe(error)}"
    return Outcome(error=cause.encode(errors="replace").decode())


def _run(job: Job, payload: bytes, row: bytes) -> Outcome:
    began = time.monotonic()
    try:
        result = job(payload, row)
        outcome = Outcome(asyncio.run(result) if inspect.iscoroutine(result) else result)
    except BaseException as error:
        outcome = _failure(error)
    outcome.seconds = time.monotonic() - began
    return outcome


async def _serve_async(job: Job, link: socket.socket, timeout: float) -> None:
    async def answer(number: int, payload: bytes, row: bytes) -> None:
        try:
            async with asyncio.timeout(timeout) as deadline:
                reply = wire.encode(Outcome(await job(payload, row)))
        except BaseException as error:
            late = Outcome(error=f"did not return within {timeout:g} s")
            reply = wire.encode(late if deadline.expired() else _failure(error))
        writer.write(frame(number, reply))

    reader, writer = await asyncio.open_connection(sock=link)
    row = b""
    async with asyncio.TaskGroup() as calls:
        while True:
            number, length, row_size, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
            payload = await reader.readexactly(length)
            row = row if row_size == SAME_ROW else await reader.readexactly(row_size)
            calls.create_task(answer(number, payload, row))


def main() -> None:
    link = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)  # what users' code prints must not reach the link
    stream = link.makefile("rb", 2**18)

    def receive(row: bytes) -> tuple[int, bytes, bytes, float]:
        if len(header := stream.read(HEADER.size)) < HEADER.size:
            sys.exit(0)
        number, length, row_size, begin_by = HEADER.unpack(header)
        return number, stream.read(length), row if row_size == SAME_ROW else stream.read(row_size), begin_by

    number, payload, row, _ = receive(b"")
    assignment = wire.decode(payload, Assignment)
    sys.path += assignment.import_path
    try:
        job = _job_for(assignment)
    except ConfigError as error:
        link.sendall(frame(number, wire.encode(Outcome(error=str(error)))))
        return
    link.sendall(frame(number, wire.encode(Outcome(job.traits))))
    if job.traits.is_async:
        asyncio.run(_serve_async(job, link, assignment.timeout))
    while True:
        number, payload, row, begin_by = receive(row)
        outcome = _run(job, payload, row) if time.monotonic() < begin_by else Outcome(begun=False)
        link.sendall(frame(number, wire.encode(outcome)))


if __name__ == "__main__":
    main()
