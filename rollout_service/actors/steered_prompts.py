"""Keeps the assembler's training prompts in step with the ledger, and tries a change on them before it is made."""

import asyncio
import itertools
import math

from rollout_service.config.schema import Config
from rollout_service.core import sets
from rollout_service.core.ledger import Ledger
from rollout_service.errors import ServiceUnavailable
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.protocol import Steer

TRIED_ROWS = 1000  # of a set, spread evenly, since tokenizing a large one takes minutes


class SteeredPrompts:
    """The training prompts under the live changes in force. `ledger` is the core's own, and is only read."""

    def __init__(self, prompts: PromptSet, config: Config, ledger: Ledger) -> None:
        self._prompts = prompts
        self._config = config
        self._ledger = ledger
        self._knows_context = False  # whether an engine has said what it takes
        self.follow()

    def engine_connected(self) -> None:
        """Notes that the prompts have been fitted to an engine's context, so that changes can be tried on them."""
        self._knows_context = True

    def follow(self) -> None:
        """Applies the ledger's added rows and token limits. Call it after a change, before the core next decides."""
        self._prompts.table.follow(self._ledger)
        self._limits = sets.current_limits(self._config, self._ledger.steering)
        for name, tokens in self._limits.items():
            self._prompts.limit_responses(name, tokens)

    async def unusable_after(self, call: Steer) -> str | None:
        """Returns why a set would have no usable row once the call raises its limit or switches it on, or None."""
        ratios = sets.current_ratios(self._config, self._ledger.steering)
        for name, tokens in (self._limits | sets.asked_limits(call, self._config)).items():
            switched_on = ratios.get(name) == 0 and call.weights.get(name)
            if not switched_on and tokens <= self._limits[name]:
                continue
            if not self._knows_context:
                raise ServiceUnavailable("The change must be tried against an engine's context, and none is up yet.")
            if fault := await self._fault_of_all(name, tokens):
                return fault
        return None

    async def _fault_of_all(self, name: str, tokens: int) -> str | None:
        """Tries a set's rows under a token limit. Returns None if any is usable, or else the last one's fault."""
        ranges = self._prompts.table.rows_of(name)
        stride = math.ceil(sum(map(len, ranges)) / TRIED_ROWS)
        for row in itertools.islice(itertools.chain(*ranges), 0, None, stride):
            self._prompts.limit_responses(name, tokens)
            fault = self._prompts.fault_of(row)
            self._prompts.limit_responses(name, self._limits[name])
            if not fault:
                return None
            await asyncio.sleep(0)  # the run goes on meanwhile
        return f"{self._prompts.name(row)}, for one: {fault}"
