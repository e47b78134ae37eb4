"""Tools, and environments that use them."""

import asyncio
import os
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
    while Path(log).read_text().count("innocent") < 20:
        time.sleep(0.02)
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
    """The episodes meet in each of their tries, and log their process."""

    async def start(self, prompt, metadata):
        self.prompt = prompt
        self.log = Path(metadata["log"])
        with self.log.open("a") as file:
            print(prompt, os.getpid(), file=file)

    async def step(self, completion):
        while self.log.read_text().count("innocent") < (20 if self.prompt == "culprit" else 40):
            await asyncio.sleep(0.02)
        if self.prompt == "culprit":
            os._exit(1)
        return 1.0


class NeverStarts(Talks):
    async def start(self):
        raise ConnectionError("no sandbox")
