"""A table's rows as token ids. A row is tokenized when it is first needed, so a large set starts at once."""

import logging
from collections import OrderedDict

import numpy as np

from rollout_service.config.schema import SamplingConfig
from rollout_service.errors import ConfigError, describe, printable
from rollout_service.model.files import ModelFiles
from rollout_service.model.tokenizer import load_tokenizer, render
from rollout_service.prompts.table import Table
from rollout_service.records import Ids
from rollout_service.wire import decode_row

CACHED_TOKENS = 2**24  # 64 MiB; rows beyond that are tokenized once in each epoch
_NAMED_IN_THE_LOG = 10
_log = logging.getLogger(__name__)


class PromptSet:
    def __init__(self, table: Table, model: ModelFiles, sampling: SamplingConfig) -> None:
        self.table = table
        self._max_new_tokens = sampling.max_new_tokens
        self._tokenizer = load_tokenizer(model.folder) if model.folder else None
        self._vocabulary = model.vocabulary or len(self._tokenizer or ())
        self._context = model.context or 2**31
        self._cache: OrderedDict[int, Ids] = OrderedDict()
        self._cached_tokens = 0
        self._last_measured: tuple[int, int | None] = (-1, None)
        self.skipped: dict[int, str] = {}  # the cause, by row

    def __len__(self) -> int:
        return len(self.table)

    @property
    def starts(self) -> list[int]:
        return self.table.starts

    def fit(self, context: int | None) -> None:
        """An engine may have been started with less context than the model has."""
        self._context = min(self._context, context or self._context)
        self._last_measured = (-1, None)

    def name(self, row: int) -> str:
        return self.table.name(row)

    def stored_bytes(self, row: int) -> int:
        return self.table.size(row) + self.ids(row).nbytes

    def text(self, row: int) -> str:
        return self._render(row)[0]

    def ids(self, row: int) -> Ids:
        if row not in self._cache:
            self._cache[row] = np.array(self._render(row)[1], np.int32)
            self._cached_tokens += len(self._cache[row]) + 64
            while self._cached_tokens > CACHED_TOKENS and len(self._cache) > 1:
                self._cached_tokens -= len(self._cache.popitem(last=False)[1]) + 64
        return self._cache[row]

    def length(self, row: int) -> int | None:
        if row == self._last_measured[0]:  # admission asks several times for each group
            return self._last_measured[1]
        if row not in self.skipped and (cause := self.fault_of(row)):
            self.skipped[row] = cause
            if len(self.skipped) <= _NAMED_IN_THE_LOG:
                _log.warning("Skipping the prompt %s: %s.", self.name(row), printable(cause))
        self._last_measured = row, None if row in self.skipped else len(self.ids(row))
        return self._last_measured[1]

    def first_usable(self, rows: range | None = None) -> int:
        for row in (rows := rows or range(len(self))):
            if not self.fault_of(row):
                return row
        raise ConfigError(
            f"prompts: none of the {len(rows)} can be used. The first, {self.name(rows[0])}: {self.fault_of(rows[0])}."
        )

    def fault_of(self, row: int) -> str | None:
        if row in self.table.blanks:
            return self.table.blanks[row]
        if self._tokenizer is None:
            return None
        try:
            ids = self.ids(row)
        except Exception as error:  # chat templates are programs, and raise what they like
            return f"it cannot be rendered ({describe(error)})"
        if not len(ids):
            return "it has no tokens"
        if ids.max() >= self._vocabulary:  # one such id kills an SGLang server
            return f"its token id {ids.max()} is outside the model's vocabulary of {self._vocabulary}"
        if (limit := self.table.source_of(row).max_tokens) and len(ids) > limit:
            return f"too long: {len(ids)} tokens, where max_tokens is {limit}"
        if len(ids) + self._max_new_tokens > self._context:
            return (
                f"too long: {len(ids)} tokens and sampling.max_new_tokens = {self._max_new_tokens} "
                f"exceed the context of {self._context}"
            )
        return None

    def _render(self, row: int) -> tuple[str, list[int]]:
        prompt = decode_row(self.table.row(row)).prompt
        return (
            (str(prompt), []) if self._tokenizer is None else render(self._tokenizer, prompt, self.table.source_of(row))
        )
