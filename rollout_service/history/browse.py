"""Answers the status page's queries of a history, reading one row group at a time and only the columns needed."""

import functools
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta, Struct

from rollout_service.errors import shorten
from rollout_service.history.folder import HistoryFolder, SampleName, sample_files
from rollout_service.history.reader import RunHistory, files_of, groups_of, prompts_of, score_names
from rollout_service.history.sample_file import row_groups
from rollout_service.history.sample_table import TOKENLESS_SCHEMA
from rollout_service.history.tables import GROUP_SCHEMA, STEP_SCHEMA, read_table
from rollout_service.protocol import Step
from rollout_service.records import Message

PAGE_ROWS = 100
PREVIEW_CHARACTERS = 160
_SHARED_CHARACTERS = 40  # of a start that prompts share, the most that a preview shows
_GROUP_COLUMNS = ("group_id", "prompt_id", "source", "fate", "reason", "cause", "surplus", "step", "lineage")
_SAMPLE_COLUMNS = ("sample", "reward", "scores", "response_tokens", "finish_reason")
_TEXT_COLUMNS = ("text", "messages", "prompt", "notes", "cause")
_Json = dict[str, Any]


class NoQuery(Struct):
    pass


class _OfAStep(Struct, kw_only=True):
    step: Step
    lineage: Step | None = None  # by default, the one that has not been rewound
    evaluation: str | None = None


class GroupsQuery(_OfAStep):
    """A query for a step's groups that have a sample which meets all these conditions."""

    fate: str | None = None
    set: str | None = None
    score: str | None = None  # which `min` and `max` are for; by default the reward
    min: float = -math.inf
    max: float = math.inf
    text: str = ""
    offset: Step = 0


class GroupQuery(_OfAStep):
    group: Annotated[int, Meta(ge=0, le=2**53)]


class PromptsQuery(Struct):
    pass_score: str | None = None
    offset: Step = 0


class PromptQuery(Struct):
    prompt: str


def curves(folder: HistoryFolder, _: NoQuery) -> _Json:
    """Returns the figures of all steps and evaluations, and as `open_step` the filling batch if it has samples."""
    history = RunHistory(folder)
    names = map(SampleName.of, sample_files(folder.filling))
    return {
        "steps": history.steps().drop_columns("time").to_pydict(),
        "evaluations": history.evaluations().drop_columns("time").to_pylist(),
        "open_step": max((name.step for name in names), default=None),
    }


def groups(folder: HistoryFolder, query: GroupsQuery) -> _Json:
    paths = _files(folder, query)
    found: dict[int, _Json] = {}
    scores: dict[str, None] = {}
    for row in _rows(paths, query.text):
        row["scores"] = msgspec.json.decode(row["scores"] or "{}")
        scores |= dict.fromkeys(row["scores"])
        group = found.setdefault(row["group_id"], {name: row[name] for name in _GROUP_COLUMNS} | {"samples": []})
        sample = {name: row[name] for name in _SAMPLE_COLUMNS if name != "scores"}
        group["samples"].append(sample | {"matches": _matches(row, query)})
    matching = [found[key] for key in sorted(found) if any(sample["matches"] for sample in found[key]["samples"])]
    shown = matching[query.offset : query.offset + PAGE_ROWS]
    _add_previews(paths, shown)
    return {
        "groups": shown,
        "matching": len(matching),
        "stored": len(found),
        "made": _groups_made(folder, query),
        "page_rows": PAGE_ROWS,
        "sets": sorted({group["source"] for group in found.values()}),
        "scores": list(scores),
    }


def group(folder: HistoryFolder, query: GroupQuery) -> _Json | None:
    """Returns one group with its samples' texts and scores, or None if it is not stored."""
    columns = [name for name in TOKENLESS_SCHEMA.names if name != "versions"]
    tables = [table for path in _files(folder, query) for table in row_groups(path, columns, [query.group])]
    if not tables:
        return None
    table = pa.concat_tables(tables)
    shared = [*_GROUP_COLUMNS, "prompt", "answer", "metadata", "epoch"]
    [whole] = table.select(shared).slice(0, 1).to_pylist()
    samples = table.drop_columns(shared).filter(pc.is_valid(table["sample"])).to_pylist()
    for sample in samples:
        sample |= {name: json.loads(sample[name] or "null") for name in ("scores", "notes", "messages")}
    return dict(whole, prompt=_messages_in(whole["prompt"]) or whole["prompt"], samples=samples)


def prompts(folder: HistoryFolder, query: PromptsQuery) -> _Json:
    """Returns a page of the prompts' pass rates, the hardest first."""
    visits = groups_of(folder)
    table = prompts_of(visits, query.pass_score).drop_columns(["steps", "pass_rates"])
    order = [("pass_rate", "ascending"), ("visits", "descending"), ("mean_reward", "ascending")]
    return {
        "prompts": table.sort_by(order).slice(query.offset, PAGE_ROWS).to_pylist(),
        "total": len(table),
        "never_solved": len(table.filter(pc.field("pass_rate") == 0)),
        "scores": score_names(visits),
        "page_rows": PAGE_ROWS,
    }


def prompt(folder: HistoryFolder, query: PromptQuery) -> _Json:
    """Returns one prompt's visits, and its text and answer if a recent visit's samples are still stored."""
    visits = groups_of(folder, pc.field("prompt_id") == query.prompt).to_pylist()
    for visit in reversed(visits[-PAGE_ROWS:]):
        if whole := group(folder, GroupQuery(step=visit["step"], lineage=visit["lineage"], group=visit["group_id"])):
            return {"visits": visits, "prompt": whole["prompt"], "answer": whole["answer"]}
    return {"visits": visits, "prompt": None, "answer": None}


def _files(folder: HistoryFolder, query: _OfAStep) -> list[Path]:
    paths = files_of(folder, query.step, query.evaluation)
    lineage = query.lineage
    if lineage is None:
        lineage = max((SampleName.of(path).lineage for path in paths if not folder.is_rewound(path)), default=None)
    return [path for path in paths if SampleName.of(path).lineage == lineage]


def _rows(paths: list[Path], text: str) -> Iterator[_Json]:
    """Yields each sample's small columns, and as `has_text` whether any of its texts contains `text`."""
    light = [*_GROUP_COLUMNS, *_SAMPLE_COLUMNS]
    columns = list(dict.fromkeys([*light, *_TEXT_COLUMNS])) if text else light
    spellings = {text, json.dumps(text, ensure_ascii=False)[1:-1]}  # some of those columns are JSON
    for path in paths:
        for table in row_groups(path, columns):
            has_text = pa.repeat(True, len(table))
            if text:
                hits = [
                    pc.match_substring(table[name], each, ignore_case=True)
                    for name in _TEXT_COLUMNS
                    for each in spellings
                ]
                has_text = functools.reduce(pc.or_kleene, hits)
            yield from table.select(light).append_column("has_text", has_text).to_pylist()


def _matches(row: _Json, query: GroupsQuery) -> bool:
    if query.fate not in (None, row["fate"]) or query.set not in (None, row["source"]) or not row["has_text"]:
        return False
    value = row["scores"].get(query.score) if query.score else row["reward"]
    if value is None:
        return not query.score and (query.min, query.max) == (-math.inf, math.inf)
    return bool(query.min <= value <= query.max)


def _add_previews(paths: list[Path], shown: list[_Json]) -> None:
    prompts_by_group: dict[int, str] = {}
    for path in paths:
        for table in row_groups(path, ["group_id", "sample", "prompt"], [each["group_id"] for each in shown]):
            firsts = table.filter(pc.equal(pc.fill_null(table["sample"], 0), 0))
            prompts_by_group |= zip(firsts["group_id"].to_pylist(), firsts["prompt"].to_pylist(), strict=True)
    lines = previews(set(prompts_by_group.values()))
    for each in shown:
        each["preview"] = lines.get(prompts_by_group.get(each["group_id"], ""), "")


def _groups_made(folder: HistoryFolder, query: _OfAStep) -> int:
    """Returns how many groups a step had, which is more than are stored once it has been thinned."""
    if query.evaluation is not None:
        return 0
    made = read_table(folder.groups_file(query.step), GROUP_SCHEMA).filter(pc.field("step") == query.step)
    steps = read_table(folder.steps, STEP_SCHEMA).filter(pc.field("step") == query.step)
    lineages = steps.filter(~pc.field("rewound"))["lineage"].to_pylist() if query.lineage is None else [query.lineage]
    return sum(lineage in lineages for lineage in made["lineage"].to_pylist())


def _messages_in(prompt: str) -> list[Message] | None:
    """Returns the messages in a cell of the column `prompt`, or None if it is plain text."""
    try:
        messages = msgspec.json.decode(prompt, type=list[Message])
    except (msgspec.DecodeError, RecursionError):
        return None
    return messages if messages and all("role" in message for message in messages) else None


def previews(prompts: set[str]) -> dict[str, str]:
    """Returns one line for each prompt. Prompts share templates, so it is taken from where they differ."""
    texts = {prompt: _on_one_line(prompt) for prompt in prompts}
    shared = dict.fromkeys(texts.values(), 0)  # the longest start that each has in common with another
    for pair in itertools.pairwise(sorted(shared)):
        length = _shared_start(pair)
        for text in pair:
            shared[text] = max(shared[text], length)
    everywhere = _shared_start(list(shared)) if len(shared) > 1 else 0
    return {prompt: _preview(text, everywhere, shared[text]) for prompt, text in texts.items()}


def _shared_start(texts: Sequence[str]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071


def _on_one_line(prompt: str) -> str:
    if messages := _messages_in(prompt):
        prompt = " ".join(str(message.get("content") or "") for message in messages)
    return " ".join(prompt.split())


def _preview(text: str, everywhere: int, shared: int) -> str:
    """Cuts a line from where all the prompts begin to differ, or from where this one leaves its closest match."""
    differs = everywhere if shared - everywhere < PREVIEW_CHARACTERS - 2 * _SHARED_CHARACTERS else shared
    if differs <= _SHARED_CHARACTERS:
        return shorten(text, PREVIEW_CHARACTERS)
    start = differs - _SHARED_CHARACTERS // 2
    start = text.find(" ", start, differs) + 1 or start
    return f"...{shorten(text[start:], PREVIEW_CHARACTERS)}"
