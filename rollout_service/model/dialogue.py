"""A worker's only access to the tokenizer. It encodes messages as token ids, and decodes a turn's ids as text."""

import asyncio
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.schema import Config
from rollout_service.errors import describe
from rollout_service.images.files import PreparedImage
from rollout_service.images.vision import BadImage, Vision
from rollout_service.model.control_tokens import control_tokens_of
from rollout_service.model.files import NO_LIMIT, ModelFiles, folder_of
from rollout_service.model.messages import Tool, ToolCall, has_images, image_parts, with_results_in_order
from rollout_service.model.parsing import Parsed, Parser, parser_for
from rollout_service.model.reasoning import CLOSING_TAG
from rollout_service.model.template import ChatTemplate, any_of, with_one_system_message
from rollout_service.model.tokenizer import as_plain_text, end_tokens_of, is_chat, load_tokenizer, messages_of, render
from rollout_service.records import Ids, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

READERS_OF_TAGS = ("exact_match", "math", "reasoning_gym", "regex")
_CODE_REWARD = ("code", "passes_tests")  # by both of its names. It reads tags too, through a form of its own
SHORT = 4000  # characters to encode, or tokens to decode: about a millisecond's work
CHARACTERS_IN_A_TOKEN = 10  # more than most texts have
PROMPT_END_TOKENS = 32  # enough for the header of the model's turn
T = TypeVar("T")


class UnusableMessages(Exception):
    """Raised for messages that cannot be encoded. The error's text completes a sentence that begins "the messages"."""


class Spelled(NamedTuple):
    """A turn's text with its special tokens, apart from the token or string that ended it."""

    body: str
    stop: str  # the stop string or stop token that follows the body, if any


class Dialogue:
    """Encodes and decodes a run's conversations with the model's tokenizer, chat template and parser.

    Apart from `run`, the methods block, and may be called from any thread. Where messages are encoded, `images` are
    those of their image parts, in order.
    """

    def __init__(self, config: Config, model: ModelFiles) -> None:
        self._config = config
        self._vocabulary = model.vocabulary or NO_LIMIT
        self.tags = model.tags
        readers = READERS_OF_TAGS + _CODE_REWARD
        self._readers_of_tags = [each for each in config.rewards if each.function.rpartition(":")[2] in readers]
        self.vision = model.vision
        self._why_no_images = model.why_no_images
        self._lock = threading.RLock()
        self._is_loaded = False
        self._templates: dict[int, ChatTemplate] = {}  # by the id of a prompt set, since two may share a name
        self._parsers: dict[int, Parser] = {}

    async def run(self, call: Callable[[], T], length: int) -> T:
        """Runs a call of this object's methods: inline if the text's `length` is short, and otherwise in a thread."""
        if not self._is_loaded or length > SHORT or not self._lock.acquire(blocking=False):
            return await asyncio.to_thread(call)
        try:
            return call()
        finally:
            self._lock.release()

    def template(self, source: PromptsConfig) -> ChatTemplate:
        with self._lock:
            if id(source) not in self._templates:
                self._templates[id(source)] = ChatTemplate(self._tokenizer, source, self._end_ids)
            return self._templates[id(source)]

    def parser(self, source: PromptsConfig) -> Parser:
        """Returns the set's parser of turns. Raises `ConfigError` if the config names one that cannot be used."""
        with self._lock:
            if id(source) not in self._parsers:
                self._parsers[id(source)] = parser_for(self.template(source), self._config.parser)
            return self._parsers[id(source)]

    def vision_or_raise(self) -> Vision:
        if not self.vision:
            raise BadImage(self._why_no_images)
        return self.vision

    def decode(self, ids: Ids) -> str:
        """Decodes token ids to text, without special tokens."""
        with self._lock:
            return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=True))

    def spell(self, ids: Ids, sampling: SamplingConfig) -> Spelled:
        """Decodes a turn with what an engine's text leaves out: its special tokens, and the stop that ended it."""
        tokens = ids.tolist()
        with self._lock:
            decode = self._tokenizer.decode
            if tokens and tokens[-1] in self._end_ids:
                return Spelled(decode(tokens[:-1]), "")
            if tokens and tokens[-1] in sampling.stop_token_ids:
                return Spelled(decode(tokens[:-1]), decode(tokens[-1:]))
            text = decode(tokens)
        start, stop = min(((text.index(stop), stop) for stop in sampling.stop if stop in text), default=(len(text), ""))
        return Spelled(text[:start], stop)

    def tags_are_read(self, source: PromptsConfig) -> bool:
        """Whether any of this set's rewards reads a completion with its tags kept."""
        return any(entry.applies_to(source.label) for entry in self._readers_of_tags)

    def with_tags(self, ids: Ids, sampling: SamplingConfig) -> str:
        """Decodes a turn, keeping tags such as </think> and </answer> even if they are special tokens or stopped it."""
        with self._lock:
            hidden = [token for token in self._special_tokens if token not in self.tags.special]
            body, stop = self.spell(ids[~np.isin(ids, hidden)], sampling)
        return body + stop if CLOSING_TAG.search(stop) else body

    def parse(
        self, context: Ids, spelled: Spelled, source: PromptsConfig, *, tools: list[Tool], find_calls: bool
    ) -> Parsed:
        """Parses a turn into reasoning, content and tool calls.

        It reads the stop string too, which may close a call.
        """
        with self._lock:
            prompt_end = str(self._tokenizer.decode(context[-PROMPT_END_TOKENS:].tolist()))
            parser = self.parser(source)
        parsed = parser.parse(spelled.body + spelled.stop, prompt_end=prompt_end, tools=tools, find_calls=find_calls)
        parsed.content = parsed.content.removesuffix(spelled.stop)
        parsed.stop = spelled.stop
        if not parsed.malformed and not self._config.sampling_of(source).keep_special_tokens:
            parsed.content = self._without_special_tokens(parsed.content)
        if parsed.calls or parsed.reasoning:
            parsed.content = parsed.content.strip()
        return parsed

    def opening(
        self,
        messages: str | list[Message],
        source: PromptsConfig,
        tools: list[Tool],
        *,
        prefix: str | None = None,
        finds_calls: bool = True,
        images: Sequence[PreparedImage] = (),
    ) -> Ids:
        """Encodes an episode's first prompt, as a row of the set would be. `prefix` is the row's `assistant_prefix`.

        With `finds_calls`, tools that the template leaves out are refused, unless the prompt names them and the config
        names a parser.
        """

        def encode() -> list[int]:
            prompt = (
                messages if isinstance(messages, str) else self.template(source).prepared(self._plain(messages, source))
            )
            shown, ids = render(self._tokenizer, prompt, source, tools, prefix=prefix)
            describes_them = self._config.parser and all(tool["function"]["name"] in shown for tool in tools)
            if tools and finds_calls and not describes_them and (cause := self.why_no_tools(source)):
                raise UnusableMessages(f"come with tools, but {cause}")
            return ids

        return self._checked(encode, images, NO_LIMIT)

    def agents_opening(
        self,
        messages: list[Message],
        source: PromptsConfig,
        tools: list[Tool],
        *,
        limit: int = NO_LIMIT,
        images: Sequence[PreparedImage] = (),
    ) -> Ids:
        """Encodes an agent's messages from the start. `limit` works as in `continuation`.

        Tools or tool results that the template would leave out are refused, since the agent cannot know of that.
        """

        def encode() -> list[int]:
            if tools and (cause := self.why_no_tools(source)):
                raise UnusableMessages(f"come with tools, but {cause}")
            if any(message["role"] == "tool" for message in messages):
                self.template(source).check_results()
            plain = self._plain(with_one_system_message(messages), source)
            return self._encode(self.template(source).render(plain, tools), limit)

        return self._checked(encode, images, limit)

    def continuation(
        self,
        messages: str | list[Message],
        source: PromptsConfig,
        *,
        last_token: int,
        calls: list[ToolCall],
        tools: list[Tool],
        limit: int = NO_LIMIT,
        images: Sequence[PreparedImage] = (),
    ) -> Ids:
        """Encodes what stands between the model's last token and its next turn. `calls` are those that it just made.

        A text with far more tokens than `limit` may be cut short, but still gives more than `limit`.
        """

        def encode() -> list[int]:
            if isinstance(messages, str) and not is_chat(self._tokenizer, source):
                between = messages
            else:
                new = self._plain(messages_of(messages, None), source, calls)
                between = self.template(source).between(calls, last_token, new, tools)
            return self._encode(between, limit)

        return self._checked(encode, images, limit)

    def why_no_tools(self, source: PromptsConfig) -> str | None:
        """Returns why the model cannot use tools, or None if it is shown them and its calls can be parsed."""
        with self._lock:
            if not is_chat(self._tokenizer, source) or not self.template(source).shows_tools:
                return "the chat template does not show them to the model"
        if not self.parser(source).reads_calls:
            return "the model's format for calls is not known: set `parser`"
        return None

    def _encode(self, text: str, limit: int) -> list[int]:
        """Encodes text, stopping well past `limit` tokens: a tool's megabytes would hold the tokenizer for seconds."""
        characters = CHARACTERS_IN_A_TOKEN * limit
        while True:
            ids = control_tokens_of(self._tokenizer).encode(text[:characters])
            if characters >= len(text) or len(ids) > 2 * limit:
                return ids
            characters *= 2

    def _plain(self, messages: list[Message], source: PromptsConfig, calls: Sequence[ToolCall] = ()) -> list[Message]:
        """Puts tool results in the order of their calls, and writes images as text. `calls` precede the messages."""
        ordered = with_results_in_order(messages, list(calls)) if len(messages) > 1 else messages
        if not any(map(has_images, messages)):
            return ordered
        if list(image_parts(ordered)) == list(image_parts(messages)):  # the caller has listed the images in its order
            messages = ordered
        return as_plain_text(messages, self._tokenizer, self.vision_or_raise(), source)

    def _checked(self, encode: Callable[[], list[int]], images: Sequence[PreparedImage], limit: int) -> Ids:
        try:
            with self._lock:
                ids = encode()
        except (UnusableMessages, BadImage):
            raise
        except Exception as error:  # chat templates are programs, and raise what they like
            raise UnusableMessages(f"cannot be rendered: {describe(error)}") from None
        if max(ids, default=0) >= self._vocabulary:  # one such id can kill an engine
            raise UnusableMessages(f"have the token id {max(ids)}, which the model lacks")
        if not images or len(ids) > limit:  # then they may have been cut, and no engine will see them
            return np.array(ids, np.int32)
        return self.vision_or_raise().expanded(np.array(ids, np.int32), [image.tokens for image in images])

    @functools.cached_property
    def _folder(self) -> str:
        return str(folder_of(self._config.model, with_weights=False))

    @functools.cached_property
    def _tokenizer(self) -> "Tokenizer":
        tokenizer = load_tokenizer(self._folder)
        self._is_loaded = True
        return tokenizer

    @functools.cached_property
    def _end_ids(self) -> frozenset[int]:
        return frozenset(end_tokens_of(self._folder))

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {token: str(added) for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}

    @functools.cached_property
    def _without_special_tokens(self) -> Callable[[str], str]:
        return functools.partial(any_of(list(self._special_tokens.values())).sub, "")
