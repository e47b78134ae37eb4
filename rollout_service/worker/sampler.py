"""The model, as one sample uses it."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rollout_service.config.schema import PromptsConfig, SamplingConfig
from rollout_service.core import seeds
from rollout_service.engines.responses import Request, Response
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.parsing import Parsed
from rollout_service.model.tools import Tool, ToolCall, tool_call
from rollout_service.records import Ids
from rollout_service.worker.messages import GenerateRequest

TakeTurn = Callable[[Request], Awaitable[Response]]


@dataclass(slots=True, kw_only=True)
class Sampler:
    """Who makes a turn's tokens, and when, is up to `take_turn`."""

    wanted: GenerateRequest
    seed: int  # the sample's
    source: PromptsConfig
    sampling: SamplingConfig
    context: int  # the most tokens that the engine takes
    dialogue: Dialogue
    take_turn: TakeTurn

    def sampling_with(self, **changes: Any) -> SamplingConfig:
        """Most turns change nothing, and need no copy."""
        same = all(getattr(self.sampling, name) == value for name, value in changes.items())
        return self.sampling if same else self.sampling.model_copy(update=changes)

    async def sample(self, context: Ids, number: int, sampling: SamplingConfig) -> Response:
        """The episode's turn with this number, from 0. Its text is as the two `keep_` settings have it."""
        request = Request(
            prompt_ids=context,
            sampling=sampling,
            seed=seeds.sample_seed(seeds.derive("turn", self.seed), 2 * number) if number else self.seed,
            lineage=self.wanted.generate.lineage,
            least_version=self.wanted.generate.least_version,
            row=self.wanted.prompt.row,
        )
        response = await self.take_turn(request)
        if len(response.ids) and (sampling.keep_special_tokens or sampling.keep_stop_text):
            body, stop = await self.dialogue.run(lambda: self.dialogue.spell(response.ids, sampling), len(response.ids))
            if sampling.keep_special_tokens:
                response.text = body
            if sampling.keep_stop_text:
                response.text += stop
        return response

    async def with_tags(self, ids: Ids) -> str | None:
        """A turn's text for the built-in rewards. None if the usual text will do."""
        if not len(ids) or not self.dialogue.may_hide_tags(ids, self.sampling):
            return None
        return await self.dialogue.run(lambda: self.dialogue.with_tags(ids, self.sampling), len(ids))

    async def parse(
        self, context: Ids, ids: Ids, sampling: SamplingConfig, *, tools: list[Tool], find_calls: bool
    ) -> Parsed:
        """The turn with these ids, which followed that context."""
        parse = functools.partial(self.dialogue.parse, source=self.source, tools=tools, find_calls=find_calls)
        return await self.dialogue.run(lambda: parse(context, self.dialogue.spell(ids, sampling)), len(ids))

    def calls_in(self, parsed: Parsed, number: int) -> list[ToolCall]:
        """With ids of nine letters and digits, since Mistral's templates take no others."""
        ids = (f"{seeds.derive('call', self.seed, number, index):09x}"[-9:] for index in range(len(parsed.calls)))
        return [tool_call(call_id, *call) for call_id, call in zip(ids, parsed.calls, strict=True)]
