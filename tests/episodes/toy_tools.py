"""Tools, and environments that use them."""

import asyncio
import contextlib
import inspect
import os
import threading
import time
from pathlib import Path

import anyio

from rollout_service import InfrastructureError
from rollout_service.model.template import EXAMPLE_TOOL
from rollout_service.sandbox.workspace import Workspace


def divide(a: float, b: float = 1) -> float:
    """Divides a by b."""
    return a / b


async def shout(text: str) -> str:
    return text.upper()


def hang():
    time.sleep(600)


def crash(log: str):
    """Ends the process: the first time, once the other episodes are in their step."""
    crashed = Path(log).with_name("crashed")
    if not crashed.exists():
        Crashes.all_in_step.wait()
    crashed.touch()
    os._exit(1)


TOOLS = [divide, shout]


class ReadsCalls:
    tools = (EXAMPLE_TOOL,)

    async def start(self):
        return None

    async def step(self, completion, tool_calls):
        if not tool_calls:
            return {"reward": 1, "length": len(completion)}
        return [{"role": "tool", "content": call["function"]["arguments"]["city"]} for call in tool_calls]


class Talks:
    """For three turns."""

    turns = 0

    async def start(self):
        return None

    async def step(self, completion):
        self.turns += 1
        return 1.0 if self.turns == 3 else "A page of search results. " * 10


class Crashes:
    """A culprit among 20 innocent episodes. They meet in each of their tries, and log their process."""

    in_step = 0
    all_in_step = threading.Event()

    async def start(self, prompt, metadata):
        self.prompt = prompt
        self.log = Path(metadata["log"])
        self.last_is_busy = metadata["last_is_busy"]
        with self.log.open("a") as file:
            print(prompt, os.getpid(), file=file)

    async def step(self, completion):
        if not self.log.with_name("crashed").exists():
            await self._meet()
        if self.prompt == "culprit":
            crash(self.log)
        while self.log.read_text().count("innocent") < 40:
            await asyncio.sleep(0.02)
        return 1.0

    async def _meet(self):
        """The innocent ones do not poll here, since whichever is running at the crash is a suspect too."""
        if self.prompt == "culprit":
            await asyncio.to_thread(self.all_in_step.wait)
            return
        Crashes.in_step += 1
        if Crashes.in_step == 20:
            if self.last_is_busy:
                self.all_in_step.set()
                hang()
            asyncio.get_running_loop().call_later(0, self.all_in_step.set)
        await asyncio.Event().wait()


class NeverStarts(Talks):
    async def start(self):
        raise ConnectionError("no sandbox")


class Obeys:
    """Does what the model's turn says. Each of its methods logs the task that it runs in."""

    def __init__(self, log=os.devnull):
        self.log = log
        self.note("__init__")

    async def start(self, prompt):
        self.note("start")
        self.stack = contextlib.AsyncExitStack()
        self.tasks = await self.stack.enter_async_context(anyio.create_task_group())
        if prompt == "Raise.":
            raise KeyError("no such level")

    async def step(self, completion):
        self.note("step")
        result = eval(completion)
        return await result if inspect.isawaitable(result) else result

    async def close(self):
        await self.stack.aclose()
        self.note("closed")

    def note(self, event):
        with open(self.log, "a") as file:
            print(event, id(asyncio.current_task()), file=file)

    async def lose_a_task(self, error):
        async def fail():
            raise error

        self.tasks.start_soon(fail)
        await asyncio.sleep(600)

    async def ignore_cancellation(self):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)
        await asyncio.sleep(600)


LOCK = threading.Lock()


def evaluate(code: str):
    """Gives the value of an expression, under a lock."""
    with LOCK:
        return eval(code)


def unavailable():
    raise InfrastructureError("the index is down")


def shell(command: str, workspace: Workspace) -> str:
    """Runs a command."""
    done = workspace.run(command)
    return done.stdout + done.stderr


class UsesItsWorkspace:
    async def start(self, workspace):
        with (workspace.path / "starts").open("a") as file:
            file.write("x")

    async def step(self, completion, workspace, **others):
        if completion == "Crash.":
            os._exit(1)
        return {"reward": 0, "starts": len((workspace.path / "starts").read_text())}


class TakesAnything(Talks):
    async def start(self, **offered):
        return " ".join(sorted(offered))
