"""A sandbox's process. Sync functions run on its main thread, one call at a time; async ones run side by side."""

import asyncio
import inspect
import os
import socket
import struct
import sys
from typing import Any

from msgspec import Struct

from rollout_service import rewards, wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, describe
from rollout_service.rewards.jobs import FilterJob, JobError, RewardJob

HEADER = struct.Struct("<QQ")  # the call's number, and the length of what follows


class Assignment(Struct):
    config: str
    reward: int | None  # None for the filter chain
    import_path: list[str]
    timeout: float


class Outcome(Struct, array_like=True):
    value: Any = None
    error: str | None = None


def frame(number: int, payload: bytes) -> bytes:
    return HEADER.pack(number, len(payload)) + payload


async def read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    number, length = HEADER.unpack(await reader.readexactly(HEADER.size))
    return number, await reader.readexactly(length)


def _failure(error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, JobError) else f"raised {describe(error)}"
    return Outcome(error=cause.encode(errors="replace").decode())


def _run(job: RewardJob | FilterJob, payload: bytes) -> Outcome:
    try:
        result = job(payload)
        return Outcome(job.finish(asyncio.run(result) if inspect.iscoroutine(result) else result))
    except BaseException as error:
        return _failure(error)


async def _serve_async(job: RewardJob | FilterJob, link: socket.socket, timeout: float) -> None:
    async def answer(number: int, payload: bytes) -> None:
        try:
            async with asyncio.timeout(timeout) as deadline:
                outcome = Outcome(job.finish(await job(payload)))  # type: ignore[misc]
        except BaseException as error:
            outcome = Outcome(error=f"did not return within {timeout:g} s") if deadline.expired() else _failure(error)
        writer.write(frame(number, wire.encode(outcome)))

    reader, writer = await asyncio.open_connection(sock=link)
    async with asyncio.TaskGroup() as calls:
        while True:
            calls.create_task(answer(*await read_frame(reader)))


def main() -> None:
    link = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)  # what users' code prints must not reach the link
    stream = link.makefile("rb")

    def receive() -> tuple[int, bytes]:
        if len(header := stream.read(HEADER.size)) < HEADER.size:
            sys.exit(0)
        number, length = HEADER.unpack(header)
        return number, stream.read(length)

    number, payload = receive()
    assignment = wire.decode(payload, Assignment)
    sys.path += assignment.import_path
    config = Config.model_validate_json(assignment.config)
    try:
        job = FilterJob(config) if assignment.reward is None else RewardJob(config, assignment.reward)
    except ConfigError as error:
        link.sendall(frame(number, wire.encode(Outcome(error=str(error)))))
        return
    if assignment.reward is not None and config.rewards[assignment.reward].function == "math":
        rewards.math("1", "1")  # its imports take seconds, which must not count against the first sample
    link.sendall(frame(number, wire.encode(Outcome([job.is_async, job.needs_answer]))))
    if job.is_async:
        asyncio.run(_serve_async(job, link, assignment.timeout))
    while True:
        number, payload = receive()
        link.sendall(frame(number, wire.encode(_run(job, payload))))


if __name__ == "__main__":
    main()
