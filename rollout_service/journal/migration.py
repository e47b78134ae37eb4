"""Brings the settings that the first release (6608365) journalled up to date, so that its runs resume.

That release misread some values in prompt files, and its fingerprint covers the rows as it read them. This module
repeats those mistakes, only to learn whether the files are still the same. The run then goes on with the same rows,
under the same numbers, read correctly.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.journal.identity import Identity
from rollout_service.prompts import files, hf_datasets, tasks
from rollout_service.prompts.fields import field_in, last_user_message, to_row, with_fields
from rollout_service.prompts.messages import BEGINS_AS_MESSAGES, messages_in, to_message
from rollout_service.prompts.table import FINGERPRINT_DIGITS, encode_row
from rollout_service.prompts.values import BlankRow, as_text
from rollout_service.records import Message

_TEMPLATE_TOKEN = re.compile(r"\{\{|\}\}|\\[A-Za-z]+\{(?!prompt\})(?!\{)|\{([A-Za-z_][\w.]*)\}")


def migrated(stored: Identity, given: Identity, sources: Sequence[PromptsConfig]) -> Identity:
    """Returns a journal's settings, with today's fingerprint if the first release took its own of the same files."""
    is_first_release = "teachers" not in stored
    differs = stored.get("prompts") != given.get("prompts")
    if is_first_release and differs and stored["prompts"] == _fingerprint(sources):
        return stored | {"prompts": given["prompts"]}
    return stored


def _fingerprint(sources: Sequence[PromptsConfig]) -> str | None:
    """Returns the first release's fingerprint of these sets, or None if it could not have read them."""
    digest = hashlib.sha256()
    try:
        for source in sources:
            for record in itertools.islice(_records(source), source.limit):
                with contextlib.suppress(BlankRow):
                    row = to_row(record, source, needs_answer=False)
                    row.prompt = _prompt(with_fields(record, source), source)
                    digest.update(encode_row(row))
    except Exception:  # whatever the cause, the resume is then refused for its prompts
        return None
    return digest.hexdigest()[:FINGERPRINT_DIGITS]


def _records(source: PromptsConfig) -> Iterator[object]:
    """Yields a set's records with Arrow's values unconverted, and with even a quoted CSV cell stripped."""
    if source.dataset:
        yield from hf_datasets.load_split(source)
    elif not source.path:
        yield from (record for _, record in tasks.generate(source))
    for file in files.files_of(source).values():
        kind = files.kind_of(file.path)
        if kind == "parquet":
            from rollout_service.prompts import parquet_files  # here, since pyarrow is slow to import

            with parquet_files.opened(file.path) as opened:
                yield from parquet_files.stored_rows(opened, file.path)
            continue
        for _, record in files.records_in(file, source):
            if kind == "csv" and isinstance(record, dict):
                record = {name: cell.strip() for name, cell in record.items()}
            yield record


def _prompt(record: dict[str, object], source: PromptsConfig) -> str | list[Message]:
    """Builds a prompt in which ShareGPT's messages stay text, and nothing separates a message's text parts."""
    template = source.template or "{prompt}"
    if "prompt" not in _TEMPLATE_TOKEN.findall(template):
        return _filled(template, record, "")
    prompt: Any = as_text(field_in(record, source.prompt_field, setting="prompt_field"))
    if isinstance(prompt, str) and not BEGINS_AS_MESSAGES.match(prompt):
        return _filled(template, record, prompt)
    prompt = messages_in(prompt) if isinstance(prompt, str) else prompt
    messages = []
    for message in prompt:
        if isinstance(parts := message.get("content"), list):
            message = message | {"content": "".join(part["text"] for part in parts)}
        messages.append(to_message(message))
    if last := last_user_message(messages):
        last["content"] = _filled(template, record, last["content"])
    return messages


def _filled(template: str, record: dict[str, object], prompt: str) -> str:
    """Fills a template in which `}}` is one brace even where it closes two, and a denominator can be a field."""

    def replacement(token: re.Match[str]) -> str:
        if not token[1]:
            return token[0][0] if token[0] in ("{{", "}}") and "{{" in template else token[0]
        value = prompt if token[1] == "prompt" else as_text(field_in(record, token[1], setting="template"))
        return "" if value is None else str(value)

    return _TEMPLATE_TOKEN.sub(replacement, template)
