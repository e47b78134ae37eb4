"""The reward and the tool of make bench-fleet."""

import asyncio
import random


def score(completion):
    return float(completion.endswith("w1001"))


class Tool:
    def __init__(self, tokens, seconds):
        self.answer, self.seconds = "w1004 " * (tokens - 2), seconds  # the chat template adds two

    async def start(self):
        return None

    async def step(self, completion):
        if not completion.endswith("w1003"):
            return 0.0
        await asyncio.sleep(self.seconds * min(random.lognormvariate(0, 1), 20))
        return self.answer
