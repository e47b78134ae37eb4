"""Moves and joins system messages, for chat templates that take them only at the start."""

import itertools

from rollout_service.records import Message


def with_one_at_the_start(messages: list[Message]) -> list[Message]:
    """Joins the system messages that a conversation begins with. Agents send several, and many templates take one."""
    first = list(itertools.takewhile(is_system, messages))
    return [_joined(first, "system"), *messages[len(first) :]] if len(first) > 1 else messages


def folded(messages: list[Message]) -> list[Message]:
    """Folds each system message into the next user message, or else the previous one, or else makes it a user message.

    None crosses a turn of the model, so a longer history begins as the shorter one did.
    """
    result: list[Message] = []
    waiting: list[Message] = []

    def settle() -> None:
        if waiting:
            before = [result.pop()] if result and result[-1]["role"] == "user" else []
            result.append(_joined(before + waiting, "user"))
            waiting.clear()

    for message in messages:
        if is_system(message):
            waiting.append(message)
        elif message["role"] == "user" and waiting:
            result.append(_joined([*waiting, message], "user"))
            waiting.clear()
        else:
            if message["role"] == "assistant":  # tools' results stay next to their calls
                settle()
            result.append(message)
    settle()
    return result


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Message], role: str) -> Message:
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return {"role": role, "content": "\n\n".join(filter(None, contents))}
    parts = []
    for content in contents:
        parts.append({"type": "text", "text": "\n\n"})
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {"role": role, "content": parts[1:]}
