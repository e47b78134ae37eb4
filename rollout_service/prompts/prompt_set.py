"""A table's rows as token ids. A row is tokenized when it is first needed, so a large set starts at once."""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Collection

import numpy as np

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.errors import ConfigError, describe, printable
from rollout_service.images import files, sources
from rollout_service.images.vision import BadImage
from rollout_service.model.files import NO_LIMIT, ModelFiles
from rollout_service.model.messages import Tool, tools_in
from rollout_service.model.template import ChatTemplate, is_system
from rollout_service.model.tokenizer import as_plain_text, load_tokenizer, render
from rollout_service.prompts.fields import field_in, normalize, parse_template, prefix_in
from rollout_service.prompts.images import folder_of_images, images_of, messages_with, naming, without_embedded_images
from rollout_service.prompts.messages import IMAGE_PARTS, PLACEHOLDER
from rollout_service.prompts.table import Table
from rollout_service.prompts.values import BadRow
from rollout_service.records import Ids
from rollout_service.wire import AnswerType, Row, decode_row

CACHED_TOKENS = 2**24  # 64 MiB; rows beyond that are tokenized once in each epoch
_CACHE_ENTRY_OVERHEAD = 64  # in tokens, so that the cache bounds the memory of very short rows too
_NAMED_IN_THE_LOG = 10
_log = logging.getLogger(__name__)


class PromptSet:
    """Tokenizes a table's rows, and says which cannot be used. A model with no tokenizer has no ids for any.

    `played` names the sets that have an agent or an environment, which may read a row's `tools` for itself.
    """

    def __init__(
        self, table: Table, model: ModelFiles, sampling: SamplingConfig, *, played: Collection[str] = ()
    ) -> None:
        self.table = table
        self._max_new_tokens = {each.label: each.sampling_over(sampling).max_new_tokens for each in table.sources}
        self._tokenizer = load_tokenizer(model.folder) if model.folder else None
        self._vocabulary = model.vocabulary or len(self._tokenizer or ())
        self._model_context = model.context or NO_LIMIT
        self._engine_context: int | None = None  # the smallest that an engine has reported
        self._context = NO_LIMIT if model.attached else self._model_context
        self._cache: OrderedDict[int, Ids] = OrderedDict()
        self._cached_tokens = 0
        self._last_measured: tuple[int, int | None] = (-1, None)  # a row, and its length
        self._templates: dict[int, ChatTemplate] = {}  # by the id of a source
        self._played = played
        self._vision = model.vision
        self._why_no_images = model.why_no_images
        self._image_tokens_by_row: dict[int, list[int]] = {}
        self.skipped: dict[int, str] = {}  # the cause, by row

    def __len__(self) -> int:
        return len(self.table)

    @property
    def starts(self) -> list[int]:
        """Each source's first row."""
        return self.table.starts

    @property
    def may_show_images(self) -> bool:
        """Whether a sample may have images: the model takes them, and rows have some or a tool could return one."""
        is_played = any(source.label in self._played for source in self.table.sources)
        return self._vision is not None and (self.table.has_images or is_played)

    def fit(self, context: int | None) -> None:
        """Limits prompts to an engine's context, or to the model's if it reports none. The smallest so far holds."""
        self._engine_context = min(context or self._model_context, self._engine_context or NO_LIMIT)
        if self._engine_context > self._context:
            self.skipped.clear()  # they are measured again
        self._context = self._engine_context
        self._last_measured = (-1, None)

    def limit_responses(self, source: str, tokens: int) -> None:
        """Sets the tokens that this set's prompts must leave free in the context for a response."""
        if tokens < self._max_new_tokens[source]:
            self.skipped.clear()  # they are measured again
        self._max_new_tokens[source] = tokens
        self._last_measured = (-1, None)

    def name(self, row: int) -> str:
        """Returns the row's `prompt_id`."""
        return self.table.name(row)

    def stored_bytes(self, row: int) -> int:
        """Returns the bytes that a row and its token ids add to a group in the queue."""
        ids = self.ids(row)
        if self._has_images(row):  # which the samples count
            return len(without_embedded_images(self.table.row(row), self.table.source_of(row))) + ids.nbytes
        return self.table.size(row) + ids.nbytes

    def image_files(self, row: int) -> dict[str, bytes] | None:
        """Returns the row's readable image files by path, or None if the model is shown no image."""
        if not self._has_images(row):
            return None
        source = self.table.source_of(row)
        contents = {}
        for value in map(sources.unwrapped, images_of(decode_row(self.table.row(row)), source)):
            if not sources.is_embedded(value):
                with contextlib.suppress(BadImage):
                    contents[str(value)] = sources.read(value, folder_of_images(source))
        return contents

    def answer_type(self, row: int) -> AnswerType:
        return AnswerType(self.table.answer_types[row])

    def text(self, row: int) -> str:
        """Returns the prompt's text as the model sees it."""
        text, _ = self._render(row)
        return text

    def ids(self, row: int) -> Ids:
        """Returns the prompt's token ids. The array is the cache's own, so it must not be changed."""
        if row not in self._cache:
            _, ids = self._render(row)
            self._cache[row] = np.array(ids, np.int32)
            self._cached_tokens += len(ids) + _CACHE_ENTRY_OVERHEAD
            while self._cached_tokens > CACHED_TOKENS and len(self._cache) > 1:
                _, oldest = self._cache.popitem(last=False)
                self._cached_tokens -= len(oldest) + _CACHE_ENTRY_OVERHEAD
        return self._cache[row]

    def length(self, row: int) -> int | None:
        """Returns a prompt's length in tokens, or None for an unusable row, which is then added to `skipped`."""
        last_row, last_length = self._last_measured
        if row == last_row:  # admission asks several times for each group
            return last_length
        if row not in self.skipped and (cause := self.fault_of(row)):
            self.skipped[row] = cause
            if len(self.skipped) <= _NAMED_IN_THE_LOG:
                _log.warning("Skipping the prompt %s: %s.", self.name(row), printable(cause))
        length = None if row in self.skipped else len(self.ids(row))
        self._last_measured = (row, length)
        return length

    def first_usable(self, rows: range | None = None) -> int:
        """Returns the first usable row among `rows`, or among all. Raises `ConfigError` if there is none."""
        rows = rows or range(len(self))
        for row in rows:
            if not self.fault_of(row):
                return row
        raise ConfigError(
            f"prompts: none of the {len(rows)} can be used. The first, {self.name(rows[0])}: {self.fault_of(rows[0])}."
        )

    def fault_of(self, row: int) -> str | None:
        """Returns why the row cannot be used, or None if it can."""
        if row in self.table.blanks:
            return self.table.blanks[row]
        if self._tokenizer is None:
            return None
        try:
            ids = self.ids(row)
        except BadImage as error:
            is_a_guess = self.table.source_of(row).image_field is None
            return f"{error} (to show the model no images, set image_field: false)" if is_a_guess else str(error)
        except BadRow as error:
            return str(error)
        except Exception as error:  # chat templates are programs, and raise what they like
            return f"it cannot be rendered ({describe(error)})"
        if not len(ids):
            return "it has no tokens"
        if ids.max() >= self._vocabulary:  # one such id can kill an engine
            return f"its token id {ids.max()} is outside the model's vocabulary of {self._vocabulary}"
        source = self.table.source_of(row)
        limit = source.max_tokens
        max_new_tokens = self._max_new_tokens[source.label]
        if limit and len(ids) > limit:
            return f"too long: {len(ids)} tokens, where max_tokens is {limit}"
        if len(ids) + max_new_tokens > self._context:
            return (
                f"too long: {len(ids)} tokens and sampling.max_new_tokens = {max_new_tokens} "
                f"exceed the context of {self._context}"
            )
        return None

    def _render(self, row: int) -> tuple[str, list[int]]:
        encoded = self.table.row(row)
        fields = decode_row(encoded)
        if self._tokenizer is None:
            return str(fields.prompt), []
        source = self.table.source_of(row)
        tools = self._tools_of(fields, source)
        tokens = self._image_tokens(row, fields, source)
        if self._vision and tokens:
            messages = messages_with(fields, [{"type": "image"}] * len(tokens))
            fields.prompt = as_plain_text(messages, self._tokenizer, self._vision, source)
        if isinstance(fields.prompt, list) and any(map(is_system, fields.prompt[1:])):
            if id(source) not in self._templates:
                self._templates[id(source)] = ChatTemplate(self._tokenizer, source, frozenset())
            fields.prompt = self._templates[id(source)].with_system_messages_placed(fields.prompt)
        text, ids = render(
            self._tokenizer, fields.prompt, source, tools, prefix=prefix_in(encoded, source.assistant_prefix)
        )
        if self._vision and tokens:
            ids = self._vision.expanded(np.array(ids, np.int32), tokens).tolist()
        if tools and tools[0]["function"]["name"] not in text and source.label not in self._played:
            raise BadRow("no chat template renders its `tools`. Write {tools} in `template`, or rename the field")
        return text, ids

    def _tools_of(self, fields: Row, source: PromptsConfig) -> list[Tool]:
        """Returns the row's tools, or none if that field holds no schemas. Raises `BadRow` for faulty ones."""
        try:
            return tools_in(fields.metadata)
        except ValueError as error:
            value = field_in(fields.metadata, "tools", setting="tools")
            is_filled_in = any(normalize(name) == "tools" for name in parse_template(source.template or "").fields)
            if "{" in str(value) and source.label not in self._played and not is_filled_in:
                raise BadRow(f"its `tools` cannot be shown to the model: {error}. Mend or rename the field") from None
            return []

    def _has_images(self, row: int) -> bool:
        """Returns whether the model is shown images for a row. Its ids must have been asked for first."""
        return row in self._image_tokens_by_row

    def _image_tokens(self, row: int, fields: Row, source: PromptsConfig) -> list[int]:
        """Returns the number of tokens for each of a row's images. They are measured once, so its ids never change."""
        if row in self._image_tokens_by_row:
            return self._image_tokens_by_row[row]
        for kind in ("video", "audio"):  # in verl's layout. The question would be asked without them
            if fields.metadata.get(f"{kind}s") and f"<{kind}>" in str(fields.prompt):
                raise BadRow(f"it has {kind} in its field '{kind}s', which the model cannot be shown")
        if not self._vision:
            if IMAGE_PARTS in fields.metadata or source.image_field or _has_unshown_images(fields, source):
                raise BadImage(f"it has images, but {self._why_no_images}")
            return []
        tokens = []
        for number, value in enumerate(images_of(fields, source), 1):
            with naming(number, value):
                file = sources.located(value, folder_of_images(source))
                tokens.append(files.tokens_of(file, self._vision, source.max_pixels))
        if tokens:
            self._image_tokens_by_row[row] = tokens
        elif source.image_field is None and PLACEHOLDER in str(fields.prompt) and (field := _field_of_images(fields)):
            raise BadImage(f"its text has {PLACEHOLDER}, and its images seem to be in {field!r}: set image_field")
        return tokens


def _has_unshown_images(fields: Row, source: PromptsConfig) -> bool:
    with contextlib.suppress(BadImage):  # its field is empty
        return bool(images_of(fields, source))
    return False


def _field_of_images(fields: Row) -> str | None:
    """Returns the first field that seems to hold images. Without one, `<image>` is only text, as in SVG."""
    for name, value in fields.metadata.items():
        if any(map(sources.looks_like_an_image, value if isinstance(value, list) else [value])):
            return name
    return None
