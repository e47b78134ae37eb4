"""Normalizes the many ways to write and typeset a number, and reads the letter of a multiple-choice option."""

import re
import unicodedata
from typing import NamedTuple

TEXT = "\0"  # stands before what was set as text, where a letter is no variable
FOREIGN = r"[\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0400-\u1fff\u3040-\ud7ff]"  # letters that are in no formula

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00d7·⋅", r" \times ")
    | {"÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≈": r"\approx ", "≤": r"\le ", "≥": r"\ge "}
)
_SUPERSCRIPT = re.compile(r"[⁺⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile(r"[¼-¾⅐-⅞]")
_GROUP = r"\s*\{((?:[^{}]|\{[^{}]*+\})*+)\}"
_STYLE = re.compile(rf"\\(?:mathbf|boldsymbol|bm|underline|boxed){_GROUP}")
_TEXT = re.compile(rf"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|it|sf)|mbox){_GROUP}|\{{\\rm ([^{{}}]*)\}}")
_THOUSANDS = r"(?<![\d.^_])(?<!frac)[1-9]\d{{0,2}}(?:(?:{})\d{{3}})+(?!\d)"
_GROUPED = re.compile(_THOUSANDS.format(r"\{,\}|,\\! ?|\\[,;: ] ?|[~\s]"))
_GROUPED_BY_COMMAS = re.compile(r"(?<!\d,)" + _THOUSANDS.format(",") + r"(?!,\d)")
_GROUPED_PLACES = re.compile(r"(?<=\.)\d{3}(?:(?:\\,|[\u2009\u202f])\d{1,3})+")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}")
_BRACKETED = re.compile(r"((?<!\\)[(\[][^()\[\]]*[)\]]|\\\{.*\\\})")
_EXPONENT = r"\s*([-+]?)\s*(\d+)\s*"

_TYPESETTING = [
    (r"\\\$|\$(?=\d)(?<!\$\$)(?![^$]*\$(?!\d))", "¤"),  # a currency's sign, which `units` takes
    (r"(?<=[\d)])\*\*(?=[-\d(])", "^"),
    (r"\$|(?<!\\)\\[()\[\]]|\*\*|\\!|\\displaystyle|\\(?:left|right)(?![a-z])", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|°|\\degree", f" {TEXT}degrees "),
    (r"\\?%", "%"),
    (r"√\s*(\d+|\w|\([^()]*\))", r"\\sqrt{\1}"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"\s+", " "),
    # The ending of an ordinal, and the e of e-notation when it is set as text.
    (rf"(?<=\d)(?: {TEXT}|\^\{{ ?{TEXT}?|\^\{{\{{)?(?:st|nd|rd|th)[ }}]*$", ""),
    (rf"(?<=\d)(?: {TEXT}[eE] ?|e(?=\{{))(?:\{{([-+]?\d+)\}}|([-+]?\d+))", r"e\1\2"),
]
_NUMBERS = [
    # Powers of ten, then e-notation, then mixed numbers.
    (rf"(?<=\d) ?(?:\\times|\\cdot|\*|x) ?10 ?\^ ?(?:[{{(]{_EXPONENT}[}})]|([-+]?\d+))", r" \\times 10^{\1\2\3}"),
    (r"(?<![\w.])(?=\.?\d)(\d*)\.?(\d*)[eE]\+?(-?)0*(\d+)", r"\1.\2 \\times 10^{\3\4}"),
    (r"(?<![\w.^/])(\d+) (?:and )?(\d+) ?/ ?(\d+)", r"(\1+\\frac{\2}{\3})"),
    # math-verify takes "8(2)" for a mixed number, and adds.
    (r"((?<![\w.^])[\d.]+(?= ?\()|\)) ?(?=\(?[\d.])", r"\1 \\times "),
    (r"(?<=\d)i\b", " i"),  # math-verify sees the imaginary unit only in a word of its own
]
_LABEL = r"(?i:(?:the )?(?:correct )?(?:option|choice|answer)(?: is)?:? )?"
_FIRST = re.compile(
    rf"{_LABEL}(?:[(\[] ?([A-Ja-j]) ?[)\]][.:]?(?! ?[+=]|[(^_*/])|([A-Ja-j])$"
    r"|([A-J]) ?(?:[).:]|(?= \d| \\frac| \\sqrt)))(.*)"
)
_LAST = re.compile(r"(.*\S) \(([A-J])\)")
_ANOTHER = re.compile(r"\( ?[A-J] ?\)|(?:\bor|\band|[,;/]) ?[A-J](?:$|[ ).:,])|(?:^| )[A-J](?:\)|[.:] )|^[A-J]$")


def normalized(text: str) -> str:
    """Strips an answer of LaTeX delimiters, fonts, spacing and thousands separators. Text gets the `TEXT` marker."""
    text = _SUPERSCRIPT.sub(lambda match: "^{" + unicodedata.normalize("NFKC", match[0]) + "}", text)
    text = _VULGAR_FRACTION.sub(_as_fraction, text).translate(_SYMBOLS)
    text = _GROUPED.sub(_digits, _GROUPED_PLACES.sub(_digits, text))
    # In brackets, a comma stands between the members of a pair.
    parts = _BRACKETED.split(text)
    parts[::2] = [_GROUPED_BY_COMMAS.sub(_digits, part) for part in parts[::2]]
    text = "".join(parts)
    while _STYLE.search(text) or _TEXT.search(text):
        text = _TEXT.sub(_as_text, _STYLE.sub(r"\1", text))
    return _rewritten(text, _TYPESETTING).rstrip(". ").lstrip()


def plain(text: str) -> str:
    """Removes the `TEXT` markers from a normalized answer, and collapses its white space."""
    return " ".join(text.replace(TEXT, " ").split())


def with_plain_numbers(text: str) -> str:
    """Rewrites mixed numbers and repeating decimals as fractions, and scientific notation with a power of ten."""
    text = plain(text)
    if re.fullmatch(r"[\d. ]+", text):  # a list, which would be read as a product
        return text.replace(" ", ", ")
    return _rewritten(_REPEATING.sub(_repeating_as_fraction, text), _NUMBERS)


def _rewritten(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _digits(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _as_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, places, period = match.groups()
    numerator = int(whole + places + period) - int(whole + places or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(places)}}}"


def _as_text(match: re.Match[str]) -> str:
    content = (match[1] or match[2] or "").replace("~", " ").strip()
    if match.string.endswith(("_", "^"), 0, match.start()):
        return f"{{{content}}}"
    if content in ("e", "i"):
        return content
    return f" {TEXT}{content} " if content[:1].isalpha() else f" {content} "


class Option(NamedTuple):
    letter: str  # a capital
    value: str  # what is written beside it, if anything


def option_in(text: str) -> Option | None:
    """Returns the multiple-choice option that a normalized answer names, or None if it names none or several."""
    if match := _FIRST.fullmatch(text):
        option = Option((match[1] or match[2] or match[3]).upper(), match[4].strip())
    elif match := _LAST.fullmatch(text):
        option = Option(match[2], match[1])
    else:
        return None
    return None if _ANOTHER.search(option.value) else option
