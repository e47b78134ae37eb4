"""Prepares the images of a worker's episodes, each once and off the event loop."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from rollout_service import wire
from rollout_service.config.prompts import PromptsConfig
from rollout_service.episodes.messages import GenerateRequest, Prompt, RowImages
from rollout_service.images import files, sources
from rollout_service.images.files import PreparedImage
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.messages import image_parts, with_image_parts
from rollout_service.prompts.images import images_of, messages_with, naming
from rollout_service.records import Message

THREADS = 4  # of their own, so that a burst of images holds up neither the tokenizer nor an update
T = TypeVar("T")
Said = TypeVar("Said", str, list[Message], str | list[Message])
_Preparing = asyncio.Future[PreparedImage]


class ImageLoader:
    """Prepares images in threads. Episodes that are open together share an image, until the last of them ends."""

    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue = dialogue
        self._threads = ThreadPoolExecutor(THREADS)
        self._preparing = weakref.WeakValueDictionary[tuple[bytes, int | None], _Preparing]()

    def in_a_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().run_in_executor(self._threads, call)
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # its waiters may all have left
        return future

    def prepared(self, content: bytes, key: bytes, max_pixels: int | None) -> _Preparing:
        """Starts to prepare an image unless that has begun, and returns its future. `key` is the content's hash."""
        vision = self._dialogue.vision_or_raise()
        preparing = self._preparing.get((key, max_pixels))
        if preparing is None:
            preparing = self.in_a_thread(lambda: files.prepare(content, vision, max_pixels))
            self._preparing[key, max_pixels] = preparing
        return preparing


class EpisodeImages:
    """The images of one episode, from its row and from later messages. Its methods raise `BadImage`."""

    def __init__(self, loader: ImageLoader, wanted: GenerateRequest, source: PromptsConfig) -> None:
        self._loader = loader
        self._wanted = wanted
        self._source = source
        self._of_the_row: list[_Preparing] = []
        self._by_key: dict[str, set[_Preparing]] = {}  # several files may give the same image
        self._times_taken = Counter[str]()

    async def of_the_row(self) -> list[PreparedImage]:
        """Returns the prepared images of the row's prompt, which must have some."""
        row = await self._row()
        self._of_the_row = self._begin(row.contents)
        images = []
        for number, (value, preparing) in enumerate(zip(row.given, self._of_the_row, strict=True), 1):
            with naming(number, value):
                images.append(await asyncio.shield(preparing))
        return images

    async def row_for_players(self) -> bytes:
        """Returns the row for an agent or an environment, with its prompt's images as OpenAI's API takes them."""
        if self._wanted.prompt.image_files is None:
            return self._wanted.prompt.row
        await self.of_the_row()  # a broken one is the row's fault, and not the player's
        row = await self._row()
        if not row.for_players:
            row.for_players = self._loader.in_a_thread(lambda: _with_data_urls(self._wanted.prompt.row, row))
        return await asyncio.shield(row.for_players)

    async def take(self, messages: Said) -> Said:
        """Prepares and keeps the messages' images, and returns a copy of the messages with keys in their place."""
        parts = list(image_parts(messages))
        if isinstance(messages, str) or not parts:
            return messages
        contents = await self._loader.in_a_thread(
            lambda: [_keyed(sources.embedded_bytes(sources.unwrapped(part))) for part in parts]
        )
        begun = self._begin(contents)
        keys = [(await asyncio.shield(preparing)).key.hex() for preparing in begun]
        for key, preparing in zip(keys, begun, strict=True):
            self._by_key.setdefault(key, set()).add(preparing)
        self._times_taken.update(keys)
        rest = iter(keys)
        return with_image_parts(messages, lambda _: {"type": "image", "key": next(rest)})

    def give_back(self, messages: list[Message]) -> None:
        """Releases the images of messages that `take` returned."""
        self._times_taken -= Counter(part["key"] for part in image_parts(messages))
        self._by_key = {key: self._by_key[key] for key in self._times_taken}

    def among(self, messages: str | list[Message]) -> list[PreparedImage]:
        """Returns the prepared images of messages that `take` returned."""
        return [next(iter(self._by_key[part["key"]])).result() for part in image_parts(messages)]

    def _begin(self, contents: list[tuple[bytes, bytes]]) -> list[_Preparing]:
        return [self._loader.prepared(content, key, self._source.max_pixels) for content, key in contents]

    async def _row(self) -> RowImages:
        wanted = self._wanted
        if not wanted.row_images:
            wanted.row_images = self._loader.in_a_thread(lambda: _row_images(wanted.prompt, self._source))
        return await asyncio.shield(wanted.row_images)


def _keyed(content: bytes) -> tuple[bytes, bytes]:
    return content, files.key_of(content)


def _row_images(prompt: Prompt, source: PromptsConfig) -> RowImages:
    assert prompt.image_files is not None
    given = images_of(wire.decode_row(prompt.row), source)
    contents = []
    for number, value in enumerate(given, 1):
        inner = sources.unwrapped(value)
        with naming(number, value):
            if not sources.is_embedded(inner) and inner not in prompt.image_files:
                raise BadImage("its file can no longer be read")
            contents.append(_keyed(prompt.image_files.get(str(inner)) or sources.embedded_bytes(inner)))
    return RowImages(given, contents)


def _with_data_urls(encoded: bytes, images: RowImages) -> bytes:
    row = wire.decode_row(encoded)
    urls = [sources.data_url(content, files.media_type_of(content)) for content, _ in images.contents]
    row.prompt = messages_with(row, [{"type": "image_url", "image_url": {"url": url}} for url in urls])
    return msgspec.json.encode(row)
