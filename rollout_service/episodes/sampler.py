"""One sample's access to the model: it builds each turn's request, and reads the turn's text and tool calls."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.core import seeds
from rollout_service.engines.responses import Request, Response
from rollout_service.episodes.images import EpisodeImages
from rollout_service.episodes.messages import GenerateRequest
from rollout_service.images.files import PreparedImage
from rollout_service.model import reasoning
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.messages import Tool, ToolCall, tool_call
from rollout_service.model.parsing import Parsed
from rollout_service.prompts.fields import prefix_in
from rollout_service.records import Ids

TakeTurn = Callable[[Request], Awaitable[Response]]


@dataclass(slots=True, kw_only=True)
class Sampler:
    """One sample's prompt, seed and settings. It builds each turn's request, and has `take_turn` make the tokens."""

    wanted: GenerateRequest
    seed: int  # the sample's
    source: PromptsConfig
    sampling: SamplingConfig
    context: int  # the most tokens that the engine takes
    dialogue: Dialogue
    images: EpisodeImages
    take_turn: TakeTurn

    def sampling_with(self, **changes: Any) -> SamplingConfig:
        """Returns the sampling settings with these changes. They are copied only if a value differs."""
        same = all(getattr(self.sampling, name) == value for name, value in changes.items())
        return self.sampling if same else self.sampling.model_copy(update=changes)

    async def sample(
        self, context: Ids, number: int, sampling: SamplingConfig, images: Sequence[PreparedImage], *, earlier: int = 0
    ) -> Response:
        """Samples the episode's turn with this number, from 0. Its text follows the two `keep_` settings.

        The first `earlier` tokens of the context are those of the turns that it goes on from. `images` are all those of
        the context. Raises `BadImage` if the context's tokens do not fit them.
        """
        if images:
            self.dialogue.vision_or_raise().check(context, sum(image.tokens for image in images))
        request = Request(
            prompt_ids=context,
            sampling=sampling,
            seed=seeds.sample_seed(seeds.derive("turn", self.seed), 2 * number) if number else self.seed,
            lineage=self.wanted.generate.lineage,
            least_version=self.wanted.generate.least_version,
            row=self.wanted.prompt.row,
            images=[image.png for image in images],
            vision=self.dialogue.vision,
            routed_from=max(earlier - 1, 0),
        )
        response = await self.take_turn(request)
        if len(response.ids) and (sampling.keep_special_tokens or sampling.keep_stop_text):
            body, stop = await self.dialogue.run(lambda: self.dialogue.spell(response.ids, sampling), len(response.ids))
            if sampling.keep_special_tokens:
                response.text = body
            if sampling.keep_stop_text:
                response.text += stop
        return response

    async def with_tags(self, context: Ids, response: Response) -> str | None:
        """Returns a turn's text with its reasoning tags, for built-in rewards, or None if the usual text will do.

        If the prompt has opened reasoning that the turn never closes, the text begins with the opening tag.
        """
        ids = response.ids
        if not len(ids) or not self.dialogue.tags_are_read(self.source):
            return None
        text = response.text
        may_stop_at_a_tag = self.sampling.stop_token_ids or any(map(reasoning.CLOSING_TAG.search, self.sampling.stop))
        if may_stop_at_a_tag or any(tag in ids for tag in self.dialogue.tags.special):  # or no tokenizer is needed
            text = await self.dialogue.run(lambda: self.dialogue.with_tags(ids, self.sampling), len(ids))
        if not reasoning.has_marks(text) and self._may_open_reasoning(context):
            text = await self.dialogue.run(lambda: self._left_open(context), len(context)) + text
        return None if text == response.text else text

    async def parse(
        self, context: Ids, ids: Ids, sampling: SamplingConfig, *, tools: list[Tool], find_calls: bool
    ) -> Parsed:
        """Splits a turn's tokens into its content, its reasoning and its tool calls."""
        parse = functools.partial(self.dialogue.parse, source=self.source, tools=tools, find_calls=find_calls)
        return await self.dialogue.run(lambda: parse(context, self.dialogue.spell(ids, sampling)), len(ids))

    def calls_in(self, parsed: Parsed, number: int) -> list[ToolCall]:
        """Returns a turn's tool calls, with ids of nine letters and digits, as Mistral's templates take no others."""
        ids = [f"{seeds.derive('call', self.seed, number, index):09x}"[-9:] for index in range(len(parsed.calls))]
        if parsed.call_numbers:  # Kimi's template heads each result with the number that the model gave its call
            ids = [f"{call_id}_{written}" for call_id, written in zip(ids, parsed.call_numbers, strict=True)]
        return [tool_call(call_id, *call) for call_id, call in zip(ids, parsed.calls, strict=True)]

    def _may_open_reasoning(self, context: Ids) -> bool:
        """Whether the prompt may end inside a reasoning tag, as far as can be told without a tokenizer.

        Where a tag is not a token, the set's settings or the row may still have it.
        """
        source = self.source
        written = (source.assistant_prefix or "", source.template or "", self.wanted.prompt.row.decode())
        return any(tag in context for tag in self.dialogue.tags.opening) or any(map(reasoning.has_marks, written))

    def _left_open(self, context: Ids) -> str:
        prompt = self.dialogue.spell(context, self.sampling_with(stop=[], stop_token_ids=[])).body
        prefix = prefix_in(self.wanted.prompt.row, self.source.assistant_prefix) or ""
        return reasoning.left_open(prompt, plain=self.dialogue.decode(context), assistant_prefix=prefix)
