"""What JSON allows and the tokenizer or a template cannot take: half of a surrogate pair, and very deep nesting."""

import json
import re

MAX_ARGUMENTS_DEPTH = 100
_SURROGATE_ESCAPES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")


def without_lone_surrogates(text: str) -> str:
    """Replaces each lone surrogate in JSON text with U+FFFD. JavaScript leaves one where it cuts a string."""
    if "\\ud" in text or "\\uD" in text:
        text = _SURROGATE_ESCAPES.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_deeper_than(value: object, limit: int) -> bool:
    """Whether lists and dicts are nested more than `limit` deep."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        if not level:
            break
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in contents for inner in each if isinstance(inner, dict | list)]
    return bool(level)


def are_too_deep(arguments: str) -> bool:
    """Whether a call's arguments, as JSON text, are nested more than `MAX_ARGUMENTS_DEPTH` deep."""
    if arguments.count("[") + arguments.count("{") <= MAX_ARGUMENTS_DEPTH:
        return False
    try:
        return is_deeper_than(json.loads(arguments), MAX_ARGUMENTS_DEPTH)
    except RecursionError:
        return True
    except ValueError:  # they stay text
        return False
