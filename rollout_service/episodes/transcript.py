"""Turns an episode's tree of turns into the sequences that a trainer gets.

A turn's ids are never encoded again. Each is trained once, in the context that it was sampled in.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from rollout_service.config.players import PlayerConfig
from rollout_service.core.messages import EpisodeError
from rollout_service.engines.responses import Response, joined, not_sampled
from rollout_service.episodes.sampler import Sampler
from rollout_service.images.files import PreparedImage
from rollout_service.records import Array, Ids, Message
from rollout_service.rewards.calls import EpisodeTokens
from rollout_service.rewards.scorer import RewardSum


@dataclass(slots=True, kw_only=True, eq=False)
class Turn:
    """One reply of the model, and the tokens that were added to the context before it."""

    parent: Self | None
    added: Ids  # between the parent's tokens and its own. With no parent, the whole prompt
    images: list[PreparedImage]  # all that its context has
    response: Response
    messages: list[Message]  # as the model saw them, with this turn at the end. Turns share them
    malformed: bool  # whether its text holds what was meant as a tool call

    def lineage(self) -> list[Self]:
        """Returns the turns that this one goes on from, the earliest first, and then itself."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]


@dataclass(slots=True)
class Branch:
    """One sequence of an episode: turns that follow one another, with the messages between them."""

    prompt_ids: Ids
    response: Response
    cut_turns: tuple[slice, ...] = ()  # of the response: those that reached their token limit
    images: Sequence[PreparedImage] = ()
    spans: dict[int, slice] = field(default_factory=dict)  # of the response, by the turn's number in its episode


@dataclass(slots=True, kw_only=True)
class Episode:
    """One played sample, before its rewards. The last branch has the last turn and the episode's finish reason."""

    branches: list[Branch]
    completion: str  # the model's last turn, or an agent's final answer
    tagged: str | None = None  # see `Sampler.with_tags`
    messages: list[Message] = field(default_factory=list)
    tokens: EpisodeTokens | None = None  # None for a single turn
    turns: int = 1
    malformed_calls: int = 0
    error: EpisodeError | None = None
    turn_rewards: list[float] = field(default_factory=list)  # one for each turn, if `step` gave any with an observation
    reward_sum: RewardSum = field(default_factory=RewardSum)  # so far, the environment's or agent's part
    decode: Callable[[Ids], Awaitable[str]] | None = None  # None for a single turn

    @property
    def last(self) -> Branch:
        return self.branches[-1]

    @property
    def oldest_version(self) -> int:
        return min(branch.response.oldest_version for branch in self.branches)

    @property
    def turn_spans(self) -> list[tuple[int, int, int]]:
        """The sequence, start and end of each turn, as in `Sample.turn_spans`."""
        spans = {
            number: (index, span.start, span.stop)
            for index, branch in enumerate(self.branches)
            for number, span in branch.spans.items()
        }
        return [spans[number] for number in sorted(spans)]

    @property
    def replies(self) -> list[Message]:
        """The messages from the model's first turn on, and then an agent's own answer."""
        # The turns are counted from the end, since a prompt may have an assistant's messages too.
        indexes = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        replies = self.messages[min(indexes[-self.turns :], default=len(self.messages)) :]
        return [*replies, {"role": "assistant", "content": self.completion}] if self._has_own_answer else replies

    async def whole_response(self) -> str | None:
        """Returns the last branch's response as text, then an agent's own answer. It is None for a single turn."""
        if not self.decode:
            return None
        text = await self.decode(self.last.response.ids)
        return f"{text}\n{self.completion}" if self._has_own_answer else text

    def note_error(self) -> None:
        """Records the episode's error in its `reward_sum`, where it goes before any error of a reward."""
        if self.error and not self.reward_sum.error:
            self.reward_sum.add_error(self.error)

    @property
    def _has_own_answer(self) -> bool:
        return not self.last.response.text.rstrip().endswith(self.completion.strip())


def context_of(parent: Turn | None, added: Ids) -> Ids:
    """Returns a turn's whole context: the tokens of `parent` and its ancestors, followed by `added`."""
    earlier = [ids for turn in parent.lineage() for ids in (turn.added, turn.response.ids)] if parent else []
    return np.concatenate([*earlier, added]) if earlier else added


async def episode_of(turns: Sequence[Turn], sampler: Sampler, player: PlayerConfig, *, cut_off: bool) -> Episode:
    """Joins turns, given in the order in which they ended, into an episode's branches."""
    dialogue = sampler.dialogue
    to_decode = sum(len(turn.added) for turn in turns if turn.parent)
    last = turns[-1]
    if to_decode:
        branches = await dialogue.run(lambda: _branches(turns, dialogue.decode), to_decode)
    else:
        branches = _branches(turns, dialogue.decode)
    if cut_off:
        branches[-1].response.finish_reason = "length"
    limit = player.max_turns * sampler.sampling.max_new_tokens
    limit = min(limit, player.max_tokens or limit, sum(sampler.context - len(each.prompt_ids) for each in branches))
    return Episode(
        branches=branches,
        completion=last.response.text,
        tagged=await sampler.with_tags(context_of(last.parent, last.added), last.response),
        messages=last.messages,
        turns=len(turns),
        malformed_calls=sum(turn.malformed for turn in turns),
        tokens=EpisodeTokens(sampled=sum(len(turn.response.ids) for turn in turns), limit=limit),
        decode=lambda ids: dialogue.run(lambda: dialogue.decode(ids), len(ids)),
    )


def _branches(turns: Sequence[Turn], decode: Callable[[Ids], str]) -> list[Branch]:
    """Splits a tree of turns into branches. A shared turn is trained in the newest, and is prompt in the others."""
    branches = []
    numbers = {turn: number for number, turn in enumerate(turns)}
    taken: set[Turn] = set()
    for leaf in reversed(turns):
        if leaf not in taken:
            path = [turn for turn in leaf.lineage() if turn not in taken]
            taken.update(path)
            branches.append(_branch(path, numbers, decode))
    return branches[::-1]


def _branch(path: list[Turn], numbers: dict[Turn, int], decode: Callable[[Ids], str]) -> Branch:
    parts: list[Response] = []
    spans = {}
    length = 0
    for turn in path:
        if parts:
            parts.append(not_sampled(turn.added, decode(turn.added), like=turn.response))
            length += len(turn.added)
        parts.append(turn.response)
        spans[numbers[turn]] = slice(length, length + len(turn.response.ids))
        length += len(turn.response.ids)
    response = joined(parts)
    if path[0].parent and response.routed_experts is not None:  # each turn has the rows of the tokens it read first
        routing = [cast(Array, turn.response.routed_experts) for turn in path[-1].lineage()]
        response = replace(response, routed_experts=np.concatenate(routing))
    cut_turns = tuple(spans[numbers[turn]] for turn in path if turn.response.finish_reason == "length")
    prompt_ids = context_of(path[0].parent, path[0].added)
    return Branch(prompt_ids=prompt_ids, response=response, cut_turns=cut_turns, images=path[-1].images, spans=spans)
