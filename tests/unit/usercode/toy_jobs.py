"""Jobs whose payload is an expression, which they evaluate with `row` and `state` in scope."""

import asyncio
import os
import time

from rollout_service.errors import ConfigError
from rollout_service.usercode.job import JobError


def complain():
    raise JobError("did it wrong")


def refuse():
    raise ConfigError("It will not do.")


class SyncJob:
    is_async = False

    def __init__(self, on_load="None"):
        self._scope = {"asyncio": asyncio, "os": os, "time": time, "complain": complain, "refuse": refuse, "state": []}
        self.traits = eval(on_load, self._scope)

    def __call__(self, payload, row):
        return eval(payload, self._scope, {"row": row})


class AsyncJob(SyncJob):
    is_async = True

    async def __call__(self, payload, row):
        result = super().__call__(payload, row)
        return await result if asyncio.iscoroutine(result) else result
