"""Messages whose content is a list of text and image parts."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import shorten
from rollout_service.images.vision import BadImage, Vision
from rollout_service.model.control_tokens import control_tokens_of
from rollout_service.model.tokenizer import is_chat
from rollout_service.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Part = dict[str, Any]
_IMAGE_TYPES = ("image", "image_url", "input_image")


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def has_images(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_image_part, content))


def image_parts(messages: str | list[Message]) -> Iterator[Part]:
    """Yields the messages' image parts, in the order in which the model sees them."""
    if not isinstance(messages, str):
        for message in filter(has_images, messages):
            yield from filter(is_image_part, message["content"])


def with_image_parts(messages: list[Message], changed: Callable[[Part], Part]) -> list[Message]:
    """Returns a copy of the messages with `changed` applied to each image part, in order."""

    def copy(message: Message) -> Message:
        return message | {"content": [changed(part) if is_image_part(part) else part for part in message["content"]]}

    return [copy(message) if has_images(message) else message for message in messages]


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
