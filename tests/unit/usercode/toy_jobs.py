"""Jobs whose payload is an expression, which they evaluate with `row` and `state` in scope."""

import asyncio
import os
import subprocess
import sys
import time

from rollout_service.errors import ConfigError
from rollout_service.usercode.job import JobError


def complain():
    raise JobError("did it wrong")


def refuse():
    raise ConfigError("It will not do.")


def start_children():
    """The ids of a plain child, of one in a session of its own, and of a daemon whose parent has gone."""
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]
    daemon = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    return [*children, int(daemon)]


def code_of_fork(ending):
    pid = os.fork()
    if not pid:
        return ending()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


async def code_of_fork_in_a_task():
    async def fork():
        return code_of_fork(lambda: sys.exit(7))

    code = await asyncio.create_task(fork())
    await asyncio.to_thread(time.sleep, 0.01)  # its end wakes the loop, unless the fork has closed that
    return code


class SyncJob:
    is_async = False

    def __init__(self, on_load="None"):
        self._scope = globals() | {"state": []}
        self.traits = eval(on_load, self._scope)

    def __call__(self, payload, row):
        return eval(payload, self._scope, {"row": row})


class AsyncJob(SyncJob):
    is_async = True

    async def __call__(self, payload, row):
        result = super().__call__(payload, row)
        return await result if asyncio.iscoroutine(result) else result
