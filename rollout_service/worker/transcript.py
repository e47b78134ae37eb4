"""An episode's tokens: a tree of turns, and the sequences that a trainer gets of it.

A turn's ids are never encoded again. Each is trained once, in the context that it was sampled in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rollout_service.config.players import PlayerConfig
from rollout_service.core.messages import EpisodeError
from rollout_service.engines.responses import Response, joined, not_sampled
from rollout_service.images.files import PreparedImage
from rollout_service.records import Array, Ids, Message
from rollout_service.rewards.calls import EpisodeTokens
from rollout_service.rewards.scorer import RewardSum
from rollout_service.worker.sampler import Sampler


@dataclass(slots=True, kw_only=True, eq=False)
class Turn:
    parent: "Turn | None"
    added: Ids  # between the parent's tokens and its own. With no parent, the whole prompt
    images: list[PreparedImage]  # all that its context has
    response: Response


@dataclass(slots=True)
class Branch:
    """Turns that follow one another, with what was said between them."""

    prompt_ids: Ids
    response: Response
    cut_turns: tuple[slice, ...] = ()  # of the response: those that reached their token limit
    images: Sequence[PreparedImage] = ()


@dataclass(slots=True, kw_only=True)
class Episode:
    """One sample, before its rewards. The last branch ends with the last turn, and has the episode's finish reason."""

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

    @property
    def last(self) -> Branch:
        return self.branches[-1]

    @property
    def oldest_version(self) -> int:
        return min(branch.response.oldest_version for branch in self.branches)


def context_of(parent: Turn | None, added: Ids) -> Ids:
    """What the model sees in a turn that adds these ids to that one."""
    parts = [added]
    while parent:
        parts += [parent.response.ids, parent.added]
        parent = parent.parent
    return np.concatenate(parts[::-1]) if len(parts) > 1 else added


async def episode_of(turns: list[Turn], sampler: Sampler, player: PlayerConfig, *, cut_off: bool) -> Episode:
    """`turns` are in the order in which they ended."""
    dialogue = sampler.dialogue
    to_decode = sum(len(turn.added) for turn in turns if turn.parent)
    last = turns[-1].response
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
        completion=last.text,
        tagged=await sampler.with_tags(last.ids),
        turns=len(turns),
        tokens=EpisodeTokens(sampled=sum(len(turn.response.ids) for turn in turns), limit=limit),
    )


def _branches(turns: list[Turn], decode: Callable[[Ids], str]) -> list[Branch]:
    """The newest branch trains the turns that it shares. The others have those in their prompt."""
    branches = []
    taken: set[Turn] = set()
    for leaf in reversed(turns):
        path = []
        turn: Turn | None = leaf
        while turn and turn not in taken:
            taken.add(turn)
            path.append(turn)
            turn = turn.parent
        if path:
            branches.append(_branch(path[::-1], decode))
    return branches[::-1]


def _branch(path: list[Turn], decode: Callable[[Ids], str]) -> Branch:
    parts: list[Response] = []
    cut_turns = []
    length = 0
    for turn in path:
        if parts:
            parts.append(not_sampled(turn.added, decode(turn.added), like=turn.response))
            length += len(turn.added)
        parts.append(turn.response)
        if turn.response.finish_reason == "length":
            cut_turns.append(slice(length, length + len(turn.response.ids)))
        length += len(turn.response.ids)
    response = joined(parts)
    if path[0].parent and response.routed_experts is not None:
        response = replace(response, routed_experts=_routing_up_to(path[-1]))
    prompt_ids = context_of(path[0].parent, path[0].added)
    return Branch(prompt_ids=prompt_ids, response=response, cut_turns=tuple(cut_turns), images=path[-1].images)


def _routing_up_to(leaf: Turn) -> Array:
    """With that of the turns in its branch's prompt. Each turn has the rows of the tokens that it read first."""
    parts = []
    turn: Turn | None = leaf
    while turn:
        assert turn.response.routed_experts is not None
        parts.append(turn.response.routed_experts)
        turn = turn.parent
    return np.concatenate(parts[::-1])
