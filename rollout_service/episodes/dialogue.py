"""An environment's messages as token ids. Only they are encoded, so earlier turns keep the ids that were sampled."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from rollout_service.config.schema import Config, PromptsConfig
from rollout_service.engines.model_files import folder_of
from rollout_service.episodes.environments import EnvironmentFailed
from rollout_service.errors import describe
from rollout_service.prompts.tokenizer import apply_template, is_chat, load_tokenizer, render
from rollout_service.records import Ids, Message

_MARK = "\ue000reply\ue000"  # private-use characters, which no template or message has


class Dialogue:
    """Its methods block, and may be called from any thread."""

    def __init__(self, config: Config, vocabulary: int | None) -> None:
        self._model, self._vocabulary, self._lock = config.model, vocabulary or 2**31, threading.Lock()
        self._folder: str | None = None

    def decode(self, ids: Ids) -> str:
        with self._lock:
            return str(self._tokenizer().decode(ids.tolist(), skip_special_tokens=True))

    def opening(self, messages: str | list[Message], source: PromptsConfig) -> Ids:
        return self._checked(lambda tokenizer: render(tokenizer, messages, source)[1])

    def continuation(self, messages: str | list[Message], source: PromptsConfig, last_token: int) -> Ids:
        """What stands between the model's last token and its next turn."""

        def encode(tokenizer: Any) -> list[int]:
            if isinstance(messages, str) and not is_chat(tokenizer, source):
                return list(tokenizer.encode(messages, add_special_tokens=False))
            new = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
            earlier = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}]
            _, found, text = apply_template(tokenizer, [*earlier, *new], source).partition(_MARK)
            if not found:
                raise ValueError("the chat template leaves out the assistant's earlier turns")
            # A turn that ended by itself already has the template's closing token.
            closer = tokenizer.added_tokens_decoder.get(last_token)
            if closer and text.lstrip().startswith(str(closer)):
                text = text.lstrip().removeprefix(str(closer))
            return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

        return self._checked(encode)

    def _checked(self, encode: Callable[[Any], list[int]]) -> Ids:
        try:
            with self._lock:
                ids = np.array(encode(self._tokenizer()), np.int32)
        except Exception as error:  # chat templates are programs, and raise what they like
            raise EnvironmentFailed(f"the environment's messages cannot be rendered: {describe(error)}") from None
        if ids.max(initial=0) >= self._vocabulary:  # one such id kills an SGLang server
            raise EnvironmentFailed(f"the environment's messages have the token id {ids.max()}, which the model lacks")
        return ids

    def _tokenizer(self) -> Any:
        self._folder = self._folder or str(folder_of(self._model, with_weights=False))
        return load_tokenizer(self._folder)
