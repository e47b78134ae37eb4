"""Separates the turns of an episode's task from an agent's side requests, such as one for a conversation's title.

No API marks side requests, so they are known by how they stand to the other turns. A turn in doubt is the task's.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from rollout_service.episodes.agents.tree import Node, message_text
from rollout_service.model.messages import with_parsed_arguments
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


class TaskSplit(NamedTuple):
    side: set[Node]
    last: Node | None  # of the task's own conversation. None if there are only requests for a title


def split(nodes: list[Node], prompt: str | list[Message]) -> TaskSplit:
    """Finds the side requests and the task's last turn. `nodes` are in the order of their replies."""
    episode = _Episode(nodes, prompt)
    side = episode.titles()
    side |= episode.unrelated([each for each in nodes if each not in side])
    task = [each for each in nodes if each not in side]
    return TaskSplit(side, next((each for each in reversed(task) if not episode.is_a_subagents(each)), None))


class _Episode:
    """An episode's turns and its prompt, with the questions about them that tell a side request."""

    def __init__(self, nodes: list[Node], prompt: str | list[Message]) -> None:
        self._all = nodes
        self._index = {each: index for index, each in enumerate(nodes)}
        self._children: dict[Node | None, list[Node]] = {}
        for each in nodes:
            self._children.setdefault(each.parent, []).append(each)
        asked = (
            [prompt] if isinstance(prompt, str) else [message_text(each) for each in prompt if each["role"] == "user"]
        )
        self._prompt = asked[-1].strip() if asked else ""
        self._said = functools.cache(lambda node: "\n".join(map(message_text, node.said)))
        self._own_words = functools.cache(lambda node: self._said(node).replace(self._prompt, ""))

    def titles(self) -> set[Node]:
        """Returns the requests that explicitly ask for a title, unless their system message is also the task's."""
        asking = {each for each in self._all if self._asks_for_a_title(each) and self._leads_nowhere(each)}
        systems = {each.system for each in self._children.get(None, ()) if each not in asking} - {""}
        return {each for each in asking if each.parent or each.system not in systems}

    def unrelated(self, others: list[Node]) -> set[Node]:
        """Returns the lone requests that are set up unlike the task's conversation, and do nothing for it."""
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

    def is_a_subagents(self, node: Node) -> bool:
        """Whether a turn is a subagent's: its conversation began with a tool call's text, and the caller went on."""
        line = node.lineage()
        errands = [
            (self._index[caller], errand)
            for caller in self._all
            if any(child not in line for child in self._children.get(caller, ()))
            and not self._is_retraced(caller, line)
            for errand in _arguments_of(caller.reply)
            if len(errand) >= _SHORTEST_ERRAND
        ]
        return any(
            index < self._index[each] and message_text(message).strip().endswith(errand)
            for each in line
            for message in [message for message in each.said if message["role"] == "user"][-1:]
            for index, errand in errands
        )

    def _is_retraced(self, caller: Node, line: list[Node]) -> bool:
        """Whether a line of turns begins with a rewritten history that has the caller's turn, and so continues it."""
        ids = {call["id"] for call in caller.reply.get("tool_calls", ())}
        return any(call["id"] in ids for message in line[0].said for call in message.get("tool_calls", ()))

    def _asks_for_a_title(self, node: Node) -> bool:
        if node in self._children or "tool_calls" in node.reply or (node.has_tools and not node.parent):
            return False
        last = node.said[-1:] if node.parent else [*node.said[:1], *node.said[1:][-1:]]
        words = "\n".join(message_text(each) for each in last if each["role"] in ("system", "user"))
        if not _ASKS_FOR_A_TITLE.search(words):
            return False
        for quoted in (self._prompt, *(each.reply["content"].strip() for each in self._before(node))):
            words = words.replace(quoted, "") if _ASKS_FOR_A_TITLE.search(quoted) else words
        if not _ASKS_FOR_A_TITLE.search(words):
            return False
        if _NAMES_THE_SESSION.search(words.replace(self._prompt, "")):
            return True
        is_short = len(node.reply["content"]) <= _LONGEST_TITLE
        return not node.parent and (is_short or not self._quotes_the_work(node))

    def _has_the_prompt(self, node: Node) -> bool:
        return self._prompt in self._said(node)

    def _before(self, node: Node) -> list[Node]:
        return self._all[: self._index[node]]

    def _leads_nowhere(self, node: Node) -> bool:
        later = self._all[self._index[node] + 1 :]
        return not any(_quotes(self._own_words(each), node.reply["content"]) for each in later)

    def _is_passed_by(self, node: Node) -> bool:
        """Whether a conversation that began before this request goes on after it."""
        index = self._index[node]
        return any(each.parent and self._index[each.parent] < index for each in self._all[index + 1 :])

    def _quotes_the_work(self, node: Node) -> bool:
        """Whether a request quotes an earlier turn, or the messages that answered one."""
        return any(
            _quotes(self._own_words(node), text)
            for each in reversed(self._before(node))
            for message in [each.reply, *(each.said if each.parent else ())]
            for text in (message_text(message), *_arguments_of(message))
        )


def _setup_of(node: Node) -> tuple[str, bool]:
    return node.system.partition("\n")[0][:_SAME_START], node.has_tools


def _quotes(text: str, source: str) -> bool:
    source = source.strip()
    if source and source in text and re.search(rf"(?<!\w){re.escape(source[:200])}", text):
        return True
    return any(phrase in text for phrase in _PHRASE.findall(source)[:50])


def _arguments_of(message: Message) -> Iterator[str]:
    """Yields the strings among the arguments of a message's tool calls."""
    for call in message.get("tool_calls", ()):
        arguments = with_parsed_arguments(call)["function"]["arguments"]
        values = arguments.values() if isinstance(arguments, dict) else [arguments]
        yield from (value.strip() for value in values if isinstance(value, str))
