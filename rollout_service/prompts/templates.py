"""Finds the fields in a prompt's template. Braces of JSON and LaTeX are text, and doubled ones stand for one."""

import functools
import re
from typing import NamedTuple

_FIELD = r"\{([A-Za-z_][\w.]*)\}"
_TOKEN = re.compile(
    r"\\[A-Za-z]+\{(?!prompt\})(?!\{)"  # text, after a LaTeX command: `\boxed{answer}` must not give the answer away
    rf"|\{{\{{|{_FIELD}|.",
    re.DOTALL,
)
_NUMERATOR = re.compile(r"\\[dt]?(?:frac|binom)\{[^{}]*\}$")


class Template(NamedTuple):
    """A parsed template, with a text before each field and one after the last."""

    texts: list[str]
    fields: list[str]


@functools.cache
def parse(template: str) -> Template:
    """Splits a template into its texts and the names of the fields between them."""
    parsed = Template([""], [])
    opened = []  # for each brace that is still open, whether it was doubled
    position = 0
    while token := _TOKEN.match(template, position):
        text = token[0]
        position = token.end()
        is_denominator = token[1] != "prompt" and _NUMERATOR.search(template, 0, token.start())
        if token[1] and not is_denominator:
            parsed.fields.append(token[1])
            parsed.texts.append("")
            continue
        if text.endswith("{"):
            opened.append(text == "{{")
        elif text == "}":
            closes_single = bool(opened) and not opened.pop()
            if not closes_single and "{{" in template and template.startswith("}", position):
                position += 1
        parsed.texts[-1] += "{" if text == "{{" else text
    return parsed
