"""What an engine's text leaves out of a turn: its special tokens, and the stop string that ended it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from rollout_service.config.schema import SamplingConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

CLOSING_TAG = re.compile(r"</\w{2,}>|\[/\w{2,}\]")  # two letters, since </s> is an end of text


class Spelled(NamedTuple):
    """A turn's text with its special tokens, but for the one that ended it."""

    body: str
    stop: str  # the stop string or stop token that follows the body, if any


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def spell(tokenizer: "Tokenizer", ids: list[int], sampling: SamplingConfig, end_ids: frozenset[int]) -> Spelled:
    if ids and ids[-1] in end_ids:
        return Spelled(str(tokenizer.decode(ids[:-1])), "")
    if ids and ids[-1] in sampling.stop_token_ids:
        return Spelled(str(tokenizer.decode(ids[:-1])), str(tokenizer.decode(ids[-1:])))
    text = str(tokenizer.decode(ids))
    start, stop = min(((text.index(stop), stop) for stop in sampling.stop if stop in text), default=(len(text), ""))
    return Spelled(text[:start], stop)


def special_tags(folder: Path) -> tuple[int, ...]:
    """The special tokens that come in pairs, such as <think> and </think>. It spares most runs the tokenizer."""
    file = folder / "tokenizer.json"
    try:
        added = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).added_tokens
    except (OSError, ValueError):  # a model may have none, and a broken one is reported when it is loaded
        return ()
    closing = [token.content for token in added if CLOSING_TAG.fullmatch(token.content)]
    paired = {*closing, *(tag.replace("/", "") for tag in closing)}
    return tuple(token.id for token in added if token.special and token.content in paired)
