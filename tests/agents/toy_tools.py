"""Tools, and environments that use them."""

import asyncio
import os
import threading
import time
from pathlib import Path

from rollout_service.model.template import EXAMPLE_TOOL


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
