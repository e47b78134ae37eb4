"""Environments for the tests. Each logs its episodes' ends to a file."""

import asyncio
import os
from pathlib import Path

from rollout_service import InfrastructureError


class ThreeTurns:
    """The prompt's first word may ask for trouble."""

    def __init__(self, log):
        self.log, self.heard = Path(log), []

    async def start(self, prompt):
        self.prompt = prompt
        return [{"role": "system", "content": "w900"}, {"role": "user", "content": prompt}]

    async def step(self, completion):
        self.heard.append(completion)
        match self.prompt.split()[0]:
            case "w801":
                raise KeyError("no such tool")
            case "w802":
                await asyncio.Event().wait()
            case "w803":
                os._exit(1)
            case "w804":
                return None
            case "w805":
                return "beyond"
            case "w806":
                return "w1"
            case "w808":
                raise InfrastructureError("no such server")
            case "w807" if len(self.heard) == 1:
                self.log.with_name("waiting").touch()
                while not self.log.with_name("go").exists():
                    await asyncio.sleep(0.05)
        return f"w90{len(self.heard)}" if len(self.heard) < 3 else {"reward": len(completion) % 2, "turns": 3}

    async def close(self):
        with self.log.open("a") as file:
            print(self.prompt, file=file)


def three_turns(folder, **settings):
    return {"function": f"{__file__}:ThreeTurns", "args": {"log": f"{folder}/closed"}} | settings
