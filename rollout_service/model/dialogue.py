"""An environment's messages as token ids. Only they are encoded, so earlier turns keep the ids that were sampled."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from rollout_service.config.schema import Config, PromptsConfig
from rollout_service.errors import describe
from rollout_service.model.files import NO_LIMIT, folder_of
from rollout_service.model.tokenizer import apply_template, is_chat, load_tokenizer, render
from rollout_service.records import Ids, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_MARK = "\ue000reply\ue000"  # private-use characters, which no template or message has
SHORT = 4000  # characters to encode, or tokens to decode: about a millisecond's work
T = TypeVar("T")


class UnusableMessages(Exception):
    """Its message says why, to follow "the messages"."""


class Dialogue:
    """Apart from `run`, its methods block, and may be called from any thread."""

    def __init__(self, config: Config, vocabulary: int | None) -> None:
        self._model = config.model
        self._vocabulary = vocabulary or NO_LIMIT
        self._lock = threading.RLock()
        self._loaded: Tokenizer | None = None
        self._added_tokens: dict[int, str] = {}

    async def run(self, call: Callable[[], T], length: int) -> T:
        """Calls its methods on a text of this length, in a thread unless that is sure to be over at once."""
        if self._loaded is None or length > SHORT or not self._lock.acquire(blocking=False):
            return await asyncio.to_thread(call)
        try:
            return call()
        finally:
            self._lock.release()

    def decode(self, ids: Ids) -> str:
        """The text, without special tokens."""
        with self._lock:
            return str(self._tokenizer().decode(ids.tolist(), skip_special_tokens=True))

    def opening(self, messages: str | list[Message], source: PromptsConfig) -> Ids:
        """An episode's first prompt, rendered as a row of that set would be."""
        return self._checked(lambda tokenizer: render(tokenizer, messages, source)[1])

    def continuation(self, messages: str | list[Message], source: PromptsConfig, last_token: int) -> Ids:
        """What stands between the model's last token and its next turn."""

        def encode(tokenizer: "Tokenizer") -> list[int]:
            if isinstance(messages, str) and not is_chat(tokenizer, source):
                return _encode(tokenizer, messages)
            new = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
            earlier = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}]
            _, found, text = apply_template(tokenizer, [*earlier, *new], source).partition(_MARK)
            if not found:
                raise ValueError("the chat template leaves out the assistant's earlier turns")
            # A turn that ended by itself already has the template's closing token.
            closer = self._added_tokens.get(last_token)
            if closer and text.lstrip().startswith(closer):
                text = text.lstrip().removeprefix(closer)
            return _encode(tokenizer, text)

        return self._checked(encode)

    def _checked(self, encode: Callable[["Tokenizer"], list[int]]) -> Ids:
        try:
            with self._lock:
                ids = encode(self._tokenizer())
        except Exception as error:  # chat templates are programs, and raise what they like
            raise UnusableMessages(f"cannot be rendered: {describe(error)}") from None
        if max(ids, default=0) >= self._vocabulary:  # one such id kills an SGLang server
            raise UnusableMessages(f"have the token id {max(ids)}, which the model lacks")
        return np.array(ids, np.int32)

    def _tokenizer(self) -> "Tokenizer":
        if self._loaded is None:
            tokenizer = load_tokenizer(str(folder_of(self._model, with_weights=False)))
            self._added_tokens = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items()}
            self._loaded = tokenizer
        return self._loaded


def _encode(tokenizer: "Tokenizer", text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
