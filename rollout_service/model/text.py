"""Recovers what an engine's text leaves out of a turn: its special tokens, and the stop string that ended it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from rollout_service.config.sampling import SamplingConfig
from rollout_service.model import reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

CLOSING_TAG = re.compile(r"</\w{2,}>|\[/\w{2,}\]")  # two letters, since </s> is an end of text


class Tags(NamedTuple):
    """The ids of a tokenizer's tags. Text without them need not be decoded again, so most runs load no tokenizer."""

    special: tuple[int, ...] = ()  # special tokens that come in pairs or mark reasoning, which an engine's text lacks
    opening: tuple[int, ...] = ()  # tokens with which a prompt may open reasoning


class Spelled(NamedTuple):
    """A turn's text with its special tokens, apart from the token or string that ended it."""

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


def tags_of(folder: Path) -> Tags:
    file = folder / "tokenizer.json"
    try:
        added = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).added_tokens
    except (OSError, ValueError):  # a model may have none, and a broken one is reported when it is loaded
        return Tags()
    closing = [token.content for token in added if CLOSING_TAG.fullmatch(token.content)]
    paired = {*closing, *(tag.replace("/", "") for tag in closing)}
    special = [token.id for token in added if token.special and (token.content in paired or _is_in_a_mark(token))]
    opening = [token.id for token in added if token.content in reasoning.CLOSING_OF]
    if not any(token.content == "<think>" for token in added) and _template_has("<think>", folder):
        import tokenizers  # the template spells the tag with ordinary tokens

        opening += tokenizers.Tokenizer.from_file(str(file)).encode("<think>", add_special_tokens=False).ids
    return Tags(special=tuple(special), opening=tuple(dict.fromkeys(special + opening)))


def _is_in_a_mark(token: _AddedToken) -> bool:
    return not token.content.isalpha() and any(token.content in mark for mark in reasoning.MARKS)


def _template_has(text: str, folder: Path) -> bool:
    files = (folder / name for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"))
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())
