"""Loads and compares models' tokenizers, and has the one way that a prompt becomes token ids."""

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, describe, shorten
from rollout_service.images.vision import BadImage, Vision
from rollout_service.model.control_tokens import control_tokens_of
from rollout_service.model.files import read_config
from rollout_service.model.fingerprints import json_in
from rollout_service.model.messages import Tool, has_images, is_image_part
from rollout_service.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_PROBED_TOKENS = 512  # of the ordinary ones, evenly spread


def hide_torch() -> None:
    """Keeps transformers from importing torch, which saves seconds and 250 MB in a process that only tokenizes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@functools.cache
def load_tokenizer(folder: str) -> "Tokenizer":
    """Loads a model's tokenizer, once in each process. It runs no code from the folder."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"model: cannot load a tokenizer from {folder}: {describe(error)}") from None


def render(
    tokenizer: "Tokenizer",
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


def is_chat(tokenizer: "Tokenizer", config: PromptsConfig) -> bool:
    """Whether plain text is wrapped in the chat template. Messages always are."""
    return bool(tokenizer.chat_template) if config.chat is None else config.chat


def messages_of(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    """Returns a prompt as a list of messages, with the system prompt first unless it has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def apply_template(
    tokenizer: "Tokenizer",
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


def as_plain_text(
    messages: list[Message], tokenizer: "Tokenizer", vision: Vision, source: PromptsConfig
) -> list[Message]:
    """Rewrites messages that have images as plain text, with the model's image tokens for each image.

    Many chat templates take only text, above all in a tool's result. Raises `BadImage`.
    """
    if not is_chat(tokenizer, source):
        raise BadImage("images need a chat template")
    if source.chat_template_args.get("add_vision_id"):
        raise BadImage("chat_template_args.add_vision_id is not supported. Number the images in the text")
    image = control_tokens_of(tokenizer).trusted([vision.start_token, vision.image_token, vision.end_token])

    def text_of(part: object) -> str:
        if is_image_part(part):
            return image
        if isinstance(part, Mapping) and isinstance(text := part.get("text"), str):
            return text
        raise BadImage(f"{shorten(repr(part), 60)} beside it is neither a text part nor an image part")

    def copy(message: Message) -> Message:
        return message | {"content": "".join(map(text_of, message["content"]))}

    return [copy(message) if has_images(message) else message for message in messages]


def difference_from(policy_folder: str, other_folder: str) -> str | None:
    """Describes the first of the policy's tokens that has another id, or none, in the other tokenizer, if any does."""
    theirs = load_tokenizer(other_folder).get_vocab()
    for token, number in sorted(load_tokenizer(policy_folder).get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(token) != number:
            return describe_difference(token, number, theirs.get(token, "no id"))
    return None


def end_tokens_of(folder: str) -> dict[int, str]:
    """Returns the tokens that end a model's response, by id, from its config files and its tokenizer."""
    tokenizer = load_tokenizer(folder)
    configs = [read_config(Path(folder)), json_in(Path(folder, "generation_config.json"))]
    ids = {tokenizer.eos_token_id}
    for ends in (config.get("eos_token_id") for config in configs):
        ids.update(ends if isinstance(ends, list) else [ends])
    return {token: str(tokenizer.decode([token])) for token in sorted(ids - {None})}


def probes_of(policy_folder: str) -> dict[str, int]:
    """Returns single-token texts and their ids, for testing a remote tokenizer. They sample the whole vocabulary.

    Every added token that encodes back to itself is among them.
    """
    tokenizer = load_tokenizer(policy_folder)
    numbers = {*range(0, len(tokenizer), max(len(tokenizer) // _PROBED_TOKENS, 1)), *tokenizer.added_tokens_decoder}
    texts = {str(tokenizer.decode([number])): number for number in sorted(numbers)}
    return {text: n for text, n in texts.items() if tokenizer.encode(text, add_special_tokens=False) == [n]}


def describe_difference(token: str, ours: int, theirs: object) -> str:
    """Returns the error message for a token whose id differs between the policy and another model."""
    return f"it has another vocabulary than the policy: {token!r} is {ours} for the policy, and {theirs} for it"
