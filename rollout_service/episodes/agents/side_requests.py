"""Tells an episode's task from what its agent asks on the side, such as a title for the session.

No API marks these, so they are known by how they stand to the other turns. A turn in doubt is the task's.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rollout_service.model.tools import with_parsed_arguments
from rollout_service.records import Message

_SESSION = r"(?:conversation|session|chat|thread)"
_ASKS_FOR_A_TITLE = re.compile(
    r"\b(?:generat|writ|giv|suggest|creat|mak|provid|propos|produc|return|repl|respond|summari|com(?:e|ing) up)"
    rf"[^.\n]{{0,60}}\stitle\b|(?<![<\w])title (?:for|this|generator)\b|\b(?:name|title) (?:this|the) {_SESSION}",
    re.IGNORECASE,
)
_NAMES_THE_SESSION = re.compile(rf"\b{_SESSION}", re.IGNORECASE)
_PHRASE = re.compile(r"\w[\w ]{14,200}\w")  # it survives quoting, escaping and reformatting
_LONGEST_TITLE = 120  # characters
_SHORTEST_ERRAND = 8  # characters that a call hands to a subagent
_SAME_START = 60  # characters of a system message. An agent may keep its state in the rest


@dataclass(eq=False)
class Exchange:
    """A request and the turn that it got."""

    messages: list[Message]  # with the turn at the end
    has_tools: bool
    parent: "Exchange | None"  # the one whose tokens it goes on from

    @property
    def said(self) -> list[Message]:
        """What the request added to its parent's messages."""
        return self.messages[len(self.parent.messages) if self.parent else 0 : -1]

    @property
    def reply(self) -> Message:
        return self.messages[-1]

    @functools.cached_property
    def system(self) -> str:
        return "\n".join(_text_of(message) for message in self.messages if message["role"] == "system")


class Sorted(NamedTuple):
    side: set[Exchange]
    last: Exchange | None  # of the task's own conversation. None if there are only requests for a title


def sort(exchanges: list[Exchange], prompt: str | list[Message]) -> Sorted:
    """`exchanges` are in the order of their replies, and `prompt` is the row's."""
    episode = _Episode(exchanges, prompt)
    side = episode.titles()
    side |= episode.unrelated([each for each in exchanges if each not in side])
    task = [each for each in exchanges if each not in side]
    return Sorted(side, next((each for each in reversed(task) if not episode.is_a_subagents(each)), None))


class _Episode:
    def __init__(self, exchanges: list[Exchange], prompt: str | list[Message]) -> None:
        self._all = exchanges
        self._place = {each: place for place, each in enumerate(exchanges)}
        self._children: dict[Exchange | None, list[Exchange]] = {}
        for each in exchanges:
            self._children.setdefault(each.parent, []).append(each)
        asked = [prompt] if isinstance(prompt, str) else [_text_of(each) for each in prompt if each["role"] == "user"]
        self._prompt = asked[-1].strip() if asked else ""
        self._said = functools.cache(lambda exchange: "\n".join(map(_text_of, exchange.said)))
        self._own_words = functools.cache(lambda exchange: self._said(exchange).replace(self._prompt, ""))

    def titles(self) -> set[Exchange]:
        """The requests that ask for one in so many words, unless their system message is also the task's."""
        asking = {each for each in self._all if self._asks_for_a_title(each) and self._leads_nowhere(each)}
        systems = {each.system for each in self._children.get(None, ()) if each not in asking} - {""}
        return {each for each in asking if each.parent or each.system not in systems}

    def unrelated(self, others: list[Exchange]) -> set[Exchange]:
        """The lone requests that are set up unlike the task's conversation, and do nothing for it."""
        roots = [each for each in others if not each.parent]
        lone = [each for each in roots if not each.has_tools and each not in self._children]
        prompted = [each for each in roots if self._has_the_prompt(each)]
        worked = [each for each in roots if each not in lone]
        side = set()
        for each in lone:
            rivals = [rival for rival in prompted if rival in worked] if each in prompted else prompted + worked
            if not rivals or _setup_of(each) in map(_setup_of, rivals) or self.is_a_subagents(each):
                continue
            if self._leads_nowhere(each) and (self._is_passed_by(each) or not self._quotes_the_work(each)):
                side.add(each)
        passed_by = set(filter(self._is_passed_by, side))
        is_its_way_of_working = len(side - passed_by) > len(others) - len(side)
        return passed_by if is_its_way_of_working else side

    def is_a_subagents(self, exchange: Exchange) -> bool:
        """Whether its conversation began with the words of a call, whose own conversation went on without it."""
        line = [exchange]
        while line[-1].parent:
            line.append(line[-1].parent)
        errands = [
            (self._place[caller], errand)
            for caller in self._all
            if any(child not in line for child in self._children.get(caller, ()))
            and not self._is_retraced(caller, line)
            for errand in _arguments_of(caller.reply)
            if len(errand) >= _SHORTEST_ERRAND
        ]
        return any(
            place < self._place[each] and _text_of(message).strip().endswith(errand)
            for each in line
            for message in [message for message in each.said if message["role"] == "user"][-1:]
            for place, errand in errands
        )

    def _is_retraced(self, caller: Exchange, line: list[Exchange]) -> bool:
        """Whether the line begins with a rewritten history that has the caller's turn, and so is its conversation."""
        ids = {call["id"] for call in caller.reply.get("tool_calls", ())}
        return any(call["id"] in ids for message in line[-1].said for call in message.get("tool_calls", ()))

    def _asks_for_a_title(self, exchange: Exchange) -> bool:
        if exchange in self._children or "tool_calls" in exchange.reply or (exchange.has_tools and not exchange.parent):
            return False
        last = exchange.said[-1:] if exchange.parent else [*exchange.said[:1], *exchange.said[1:][-1:]]
        words = "\n".join(_text_of(each) for each in last if each["role"] in ("system", "user"))
        if not _ASKS_FOR_A_TITLE.search(words):
            return False
        for quoted in (self._prompt, *(each.reply["content"].strip() for each in self._before(exchange))):
            words = words.replace(quoted, "") if _ASKS_FOR_A_TITLE.search(quoted) else words
        if not _ASKS_FOR_A_TITLE.search(words):
            return False
        if _NAMES_THE_SESSION.search(words.replace(self._prompt, "")):
            return True
        is_short = len(exchange.reply["content"]) <= _LONGEST_TITLE
        return not exchange.parent and (is_short or not self._quotes_the_work(exchange))

    def _has_the_prompt(self, exchange: Exchange) -> bool:
        return self._prompt in self._said(exchange)

    def _before(self, exchange: Exchange) -> list[Exchange]:
        return self._all[: self._place[exchange]]

    def _leads_nowhere(self, exchange: Exchange) -> bool:
        later = self._all[self._place[exchange] + 1 :]
        return not any(_quotes(self._own_words(each), exchange.reply["content"]) for each in later)

    def _is_passed_by(self, exchange: Exchange) -> bool:
        """Whether a conversation from before it goes on after it."""
        place = self._place[exchange]
        return any(each.parent and self._place[each.parent] < place for each in self._all[place + 1 :])

    def _quotes_the_work(self, exchange: Exchange) -> bool:
        """Whether it has any of an earlier turn, or of what that was answered with."""
        return any(
            _quotes(self._own_words(exchange), text)
            for each in reversed(self._before(exchange))
            for message in [each.reply, *(each.said if each.parent else ())]
            for text in (_text_of(message), *_arguments_of(message))
        )


def _setup_of(exchange: Exchange) -> tuple[str, bool]:
    return exchange.system.partition("\n")[0][:_SAME_START], exchange.has_tools


def _quotes(text: str, source: str) -> bool:
    source = source.strip()
    if source and source in text and re.search(rf"(?<!\w){re.escape(source[:200])}", text):
        return True
    return any(phrase in text for phrase in _PHRASE.findall(source)[:50])


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _arguments_of(message: Message) -> Iterator[str]:
    """The texts among the arguments of its calls."""
    for call in message.get("tool_calls", ()):
        arguments = with_parsed_arguments(call)["function"]["arguments"]
        values = arguments.values() if isinstance(arguments, dict) else [arguments]
        yield from (value.strip() for value in values if isinstance(value, str))
