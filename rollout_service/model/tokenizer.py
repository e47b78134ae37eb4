"""The model's tokenizer, and the one way that a prompt becomes token ids."""

import functools
import os
import sys
from typing import TYPE_CHECKING

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, describe
from rollout_service.model.control_tokens import control_tokens_of
from rollout_service.model.tools import Tool
from rollout_service.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def hide_torch() -> None:
    """Keeps transformers from importing torch, which saves seconds and 250 MB in a process that only tokenizes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@functools.cache
def load_tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    """Loads a model's tokenizer, once in each process. It runs no code from the folder."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"model: cannot load a tokenizer from {folder}: {describe(error)}") from None


def render(
    tokenizer: "PreTrainedTokenizerBase",
    prompt: str | list[Message],
    config: PromptsConfig,
    tools: list[Tool],
    *,
    prefix: str | None = None,
) -> tuple[str, list[int]]:
    """Returns the text that the model sees, and its ids. `prefix` is `assistant_prefix` with the row's fields in it."""
    control = control_tokens_of(tokenizer)
    prefix = (config.assistant_prefix or "") if prefix is None else prefix
    if not is_chat(tokenizer, config) and isinstance(prompt, str):
        text = (f"{config.system_prompt}\n\n{prompt}" if config.system_prompt else prompt) + prefix
        has_bos = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        return text, control.encode(text, add_special_tokens=not has_bos)
    if config.template:
        prompt = list(messages_of(prompt, None))
        last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if last is not None and isinstance(content := prompt[last].get("content"), str):
            prompt[last] = prompt[last] | {"content": control.trusting(content, config.template)}
    text = apply_template(tokenizer, prompt, config, tools=tools)
    if prefix:
        text += control.hidden(control.trusting(prefix, config.assistant_prefix))
    return control.shown(text), control.encode(text)


def is_chat(tokenizer: "PreTrainedTokenizerBase", config: PromptsConfig) -> bool:
    """Whether plain text is wrapped in the chat template. Messages always are."""
    return bool(tokenizer.chat_template) if config.chat is None else config.chat


def messages_of(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    """Returns a prompt as a list of messages, with the system prompt first unless it has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def apply_template(
    tokenizer: "PreTrainedTokenizerBase",
    prompt: str | list[Message],
    config: PromptsConfig,
    *,
    tools: list[Tool] | None,
    go_on: bool = True,
) -> str:
    """Renders messages with the chat template. With `go_on`, the text ends where the model continues.

    That is in a new turn, or in a last message of its own. Control tokens that the messages or tools spell are hidden
    in the text, so only `ControlTokens.encode` may encode it.
    """
    if not tokenizer.chat_template and "chat_template" not in config.chat_template_args:
        raise ValueError("the model has no chat template; give one as chat_template_args.chat_template")
    control = control_tokens_of(tokenizer)
    messages = messages_of(control.hidden(prompt), config.system_prompt)
    begun = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not begun, "continue_final_message": begun, **config.chat_template_args}
    if not go_on:
        options |= {"add_generation_prompt": False, "continue_final_message": False}
    if tools:
        options["tools"] = control.hidden(tools)
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
