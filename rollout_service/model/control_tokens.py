"""Keeps text that spells a control token from becoming that token.

Before the chat template sees such a spelling, a number takes its place. The control tokens that the rendered text
still has are then the template's own. transformers' `sanitize_control_tokens` does not do this job: it gives no text
to cut a turn out of, passes over the keys of schemas and arguments, and takes tags such as <think> for control tokens.
"""

import contextlib
import functools
import itertools
import re
import secrets
import threading
from typing import TYPE_CHECKING, Any

import msgspec

from rollout_service.model.reasoning import MARKS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# Digits pass through any escaping or change of case. No text can know these, and no ids depend on them.
_HIDDEN, _TRUSTED = (str(10**17 + secrets.randbelow(9 * 10**17)) for _ in range(2))
_STAND_IN = re.compile(rf"{_HIDDEN}(\d{{6}})([01])([01])")  # a token's number, and whether it lacks either end
_TRUSTED_STAND_IN = re.compile(rf"{_TRUSTED}(\d{{6}})")
_NOT_LITERAL = re.compile(r"\{[\w.]*\}|[{}]|<image>")  # what may differ between a setting and the text filled into it
_TAG = re.compile(r"<.+>|\[.+\]")
_ROLE = re.compile(r"(?<![a-z])(?:system|developer|user|assistant|observation|im_start|im_end)(?![a-z])", re.IGNORECASE)


class ControlTokens:
    """Keeps text in a message that spells a control token from being encoded as that token. It is thread-safe.

    `hidden` replaces such text before the chat template runs, and `encode` turns it into ordinary tokens afterwards.
    Control tokens are the special tokens and the markers of roles, which some tokenizers do not flag as special. In a
    tool's result, the template's other tags count too. Elsewhere they stay tokens, since a prompt may ask for <think>.
    """

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {each.content for each in added.values() if each.special}
        tags = {each.content for each in added.values() if _TAG.fullmatch(each.content)} - special
        everywhere = special | _role_markers(tags, tokenizer)
        template = str(tokenizer.chat_template)
        in_results = everywhere | {tag for tag in tags if tag in template or tag in MARKS or "tool" in tag.lower()}
        self._spelling_of = {token: each.content for token, each in added.items() if each.content in in_results}
        self._added = {each: added[token] for token, each in self._spelling_of.items() if each.strip()}
        self._spellings: list[str] = list(self._added)
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings)}
        self._pattern = re.compile(_trie(self._spellings) or "(?!)")
        self._outside_results = re.compile(_trie([each for each in self._spellings if each in everywhere]) or "(?!)")
        in_json = [_bracketed_json(each)[2:-2].decode("latin-1") for each in self._spellings]
        self._pattern_in_json = re.compile((_trie(in_json) or "(?!)").encode("latin-1"))
        self._lock = threading.Lock()  # `split_special_tokens` is a state of the tokenizer

    def trusted(self, tokens: list[int]) -> str:
        """Returns text that, inside a message, passes through `hidden` and encodes to these very control tokens."""
        return "".join(map(self._trusted, self._tokenizer.convert_ids_to_tokens(tokens)))

    def trusting(self, text: str, setting: str | None) -> str:
        """Marks as trusted the control tokens that came from a setting's own text, and not from a row's fields.

        `text` is the `setting` with its fields filled in. `hidden` leaves the marked tokens alone.
        """
        if not setting or not self._outside_results.search(setting):
            return text
        first, *later = _NOT_LITERAL.split(setting)
        if first not in text:
            return text
        before = text[: text.index(first)]
        rest = text[text.index(first) + len(first) :]
        pieces: list[str] = []
        for literal in filter(None, reversed(later)):
            rest, found, filled = rest.rpartition(literal)
            if not found:
                return text
            pieces += [filled, self._all_trusted(literal)]
        return "".join([before, self._all_trusted(first), rest, *reversed(pieces)])

    def hidden(self, value: Any) -> Any:
        """Returns the text, messages or tools with a stand-in for each spelled control token.

        The input is unchanged.
        """
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # one search spares most values the walk
            whole = _bracketed_json(value)
            if not self._pattern_in_json.search(whole) and _TRUSTED.encode() not in whole and b"<text><:" not in whole:
                return value
        return self._hidden(value, self._outside_results)

    def shown(self, text: str) -> str:
        """Puts the hidden spellings back, which gives the text as the model reads it."""
        return _STAND_IN.sub(self._spelling, text) if _HIDDEN in text else text

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Encodes a rendered text. The spellings that `hidden` took out become ordinary tokens."""
        with self._lock:
            if _HIDDEN not in text:
                return self._encode(text, add_special_tokens=add_special_tokens)
            ids: list[int] = []
            done = 0
            for before, after in itertools.pairwise([None, *self._pattern.finditer(text), None]):
                start = before.end() if before else 0
                end = after.start() if after else len(text)
                if _HIDDEN in (between := text[start:end]):
                    between = between.lstrip() if before and self._added[before[0]].rstrip else between
                    between = between.rstrip() if after and self._added[after[0]].lstrip else between
                    ids += self._encode(text[done:start]) + self._as_text(self.shown(between), is_first=not before)
                    done = end
            return ids + self._encode(text[done:])

    def _hidden(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            # Templates write keys and names in angle brackets, which would complete a spelling.
            bracketed = f"<{value}>"
            if pattern.search(bracketed):
                value = pattern.sub(self._stand_in, bracketed)[1:-1]
            if _TRUSTED in value:
                value = _TRUSTED_STAND_IN.sub(lambda match: self._spellings[int(match[1])], value)
            return value
        if isinstance(value, dict):
            pattern = self._pattern if value.get("role") == "tool" else pattern
            return {self._hidden(key, pattern): self._hidden(each, pattern) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(each, pattern) for each in self._with_split_spellings_joined(list(value))]
        return value

    def _encode(self, text: str, *, add_special_tokens: bool = False, **options: Any) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False, **options
        )
        return ids

    def _as_text(self, text: str, *, is_first: bool) -> list[int]:
        ids = []
        for token in self._encode(text, split_special_tokens=True) if is_first else self._inside_a_text(text):
            if token in self._spelling_of and token != self._tokenizer.unk_token_id:  # a word of the vocabulary too
                ids += [each for letter in self._spelling_of[token] for each in self._inside_a_text(letter)]
            else:
                ids.append(token)
        return ids

    def _inside_a_text(self, text: str) -> list[int]:
        """Encodes text as if it stood in the middle of a longer one.

        SentencePiece puts a space before what it is given, so a line break is put first and then taken off again.
        """
        line_break, ids = (self._encode(each, split_special_tokens=True) for each in ("\n", f"\n{text}"))
        if ids[: len(line_break)] == line_break:
            return ids[len(line_break) :]
        return self._encode(text, split_special_tokens=True)

    def _trusted(self, spelling: str) -> str:
        return f"{_TRUSTED}{self._numbers[spelling]:06}" if spelling in self._numbers else spelling

    def _all_trusted(self, text: str) -> str:
        return self._outside_results.sub(lambda match: self._trusted(match[0]), text)

    def _stand_in(self, match: re.Match[str]) -> str:
        """Returns the numbered marker that replaces one control token's text, for `re.sub`.

        `_hidden` wraps the whole string in < and >, and strips them afterwards, so a match that took one gives it back.
        """
        opens = match.start() == 0
        closes = match.end() == len(match.string)
        if (opens or closes) and re.fullmatch(r"\w*", match[0][opens : len(match[0]) - closes]):
            return match[0]  # a word such as a role, which templates compare
        return f"{'<' * opens}{_HIDDEN}{self._numbers[match[0]]:06}{opens:d}{closes:d}{'>' * closes}"

    def _spelling(self, stand_in: re.Match[str]) -> str:
        spelling = self._spellings[int(stand_in[1])]
        return spelling[int(stand_in[2]) : len(spelling) - int(stand_in[3])]

    def _with_split_spellings_joined(self, parts: list[Any]) -> list[Any]:
        """Joins adjacent text parts if together they spell a control token, since templates write them with no gap."""
        if len(parts) < 2:
            return parts
        joined = []
        for are_text, same in itertools.groupby(parts, _is_a_text_part):
            run = list(same)
            if are_text and self._pattern.search(text := "".join(part["text"] for part in run)):
                run = [run[0] | {"text": text}]
            joined += run
        return joined


@functools.cache
def control_tokens_of(tokenizer: "Tokenizer") -> ControlTokens:
    return ControlTokens(tokenizer)


def _role_markers(tags: set[str], tokenizer: "Tokenizer") -> set[str]:
    """Returns the tags that the chat template writes between two turns, and those that name a role."""
    seams = ""
    if tags and tokenizer.chat_template:
        messages = [{"role": role, "content": _HIDDEN} for role in ("user", "assistant", "user")]
        with contextlib.suppress(Exception):  # templates are programs, and raise what they like
            text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
            seams = text.partition(_HIDDEN)[2]
    return {tag for tag in tags - {*MARKS, "<answer>", "</answer>"} if tag in seams or _ROLE.search(tag)}


def _bracketed_json(value: object) -> bytes:
    """Encodes a value as JSON with each string in angle brackets, so that one search finds any spelling in it."""
    return msgspec.json.encode(value).replace(b'"', b"><")


def _is_a_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _trie(texts: list[str]) -> str:
    """Returns a regex for the longest of these texts. It stays fast for the 1,000 tokens that some models have."""
    groups = itertools.groupby(sorted(filter(None, texts)), key=lambda text: text[0])
    branches = [re.escape(first) + _trie([text[1:] for text in same]) for first, same in groups]
    if len(branches) < 2 and "" not in texts:
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""
