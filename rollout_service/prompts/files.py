"""Finds a set's files, and reads them as people save them. Every refusal names the file, the line and the cause."""

import contextlib
import logging
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rollout_service.config.paths import is_pattern, matches
from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts import csv_files, json_files
from rollout_service.prompts.fields import Records, key_column
from rollout_service.prompts.sizes import Allowance, Layout, measure_text
from rollout_service.prompts.text_files import TextFile

_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, which is a zip archive, and .xls
FORMATS = ".jsonl, .json, .parquet, .csv, .tsv or .txt"
_Kind = Literal["parquet", "json", "csv", "plain"]
_KINDS: dict[str, _Kind] = {".parquet": "parquet", ".csv": "csv", ".tsv": "csv", ".txt": "plain"}  # by suffix
_KINDS |= {".jsonl": "json", ".ndjson": "json", ".json": "json"}
_COMPRESSION = re.compile(r"\.(gz|zstd?)$")
_UNREADABLE_DATA = re.compile(
    r"\.(xlsx?|ods|zip|tar|tgz|bz2|xz|lz4|7z|arrow|feather|avro|orc|incomplete|part|jl|jsonlines|pq|parq|pkl|pickle)$"
    r"|[._-][0-9]+$|\.(jsonl|csv|tsv|txt)[._-]?a[a-z]$"  # pieces, as Spark and `split` name them
)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|notice|citation|changelog)(\.(md|txt|rst|cff))?|(dataset_infos?|dataset_dict|state)\.json"
)
_SPLIT = re.compile(
    r"(?i)(?<![a-z])(train|test|validation|valid|val|dev|eval|h[eo]ld[-_]?out)(?:ing|uation|set|data)?(?![a-z])"
)
_log = logging.getLogger(__name__)


def files_of(source: PromptsConfig) -> dict[str, TextFile]:
    """Returns a set's shards by name, or its one file under an empty name. A set with no `path` has none."""
    if not (path := source.path):
        return {}
    shards = _shards_of(path) if is_pattern(path) or os.path.isdir(path) else {"": path}
    return {name: TextFile(shard, source.encoding) for name, shard in shards.items()}


def read_records(source: PromptsConfig, allowance: Allowance | None) -> Records:
    """Yields the records of all a set's files. An `allowance` is checked against all of them before any is parsed."""
    files = files_of(source)
    if allowance:
        for file in files.values():
            with _reading(file):
                _measure(file, allowance)
    for name, file in files.items():
        with _reading(file):
            records = records_in(file, source)
            yield from ((f"{name}, {where}", record) for where, record in records) if name else records


@contextlib.contextmanager
def _reading(file: TextFile) -> Iterator[None]:
    try:
        try:
            yield
        except UnicodeError:
            raise file.undecodable() from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the prompts in {file.path}: {cause}.") from None


def kind_of(path: Path) -> _Kind:
    """Tells a file's format by its first bytes and its suffix. Raises `ConfigError` if it is none that we read."""
    if not stat.S_ISREG(path.stat().st_mode):  # it is read more than once, and again on a resume
        raise ConfigError(f"{path}: this is a pipe or a device. Save the prompts in a file.")
    suffix = format_of(path)
    with path.open("rb") as opened:
        magic = opened.read(4)
    if magic == _PARQUET_MAGIC or suffix == ".parquet":
        return "parquet"
    if magic in _SPREADSHEET_MAGICS:
        raise ConfigError(f"{path}: this is a spreadsheet or a zip archive. Save the prompts as CSV or JSONL.")
    if suffix:
        return _KINDS[suffix]
    raise ConfigError(f"{path}: cannot tell the format. Name it {FORMATS}. Only gzip and zstd are decompressed.")


def _measure(file: TextFile, allowance: Allowance) -> None:
    kind = kind_of(file.path)
    if kind == "parquet":
        from rollout_service.prompts import parquet_files  # here, since pyarrow is slow to import

        parquet_files.measure(file.path, allowance)
        return
    layout: Layout = "table" if kind == "csv" else "lines"
    if kind == "json" and json_files.is_document(file):
        layout = "document"
    measure_text(file, layout, allowance)


def records_in(file: TextFile, source: PromptsConfig) -> Records:
    """Yields the records of one file, whatever its format."""
    column = key_column(source)  # it tells the rows from a title or a wrapper around them
    match kind_of(file.path):
        case "parquet":
            from rollout_service.prompts import parquet_files

            rows = parquet_files.read_rows(file.path, file.encoding)
            return ((f"row {number}", row) for number, row in enumerate(rows, 1))
        case "json":
            return json_files.read_records(file, column)
        case "csv":
            return csv_files.read_records(file, column)
        case "plain":
            return _read_plain(file)


def _read_plain(file: TextFile) -> Records:
    file.refuse_if_garbled()
    for number, line in enumerate(file.lines(), 1):
        if prompt := line.strip():
            yield f"line {number}", prompt


def format_of(path: Path) -> str | None:
    """Returns a file's suffix, less any of compression, or None if it names no format of prompts."""
    suffix = _uncompressed(path).suffix
    return suffix if suffix in _KINDS else None


def _shards_of(path: Path) -> dict[str, Path]:
    """Returns the files of a folder or a glob by name, with `part-2` before `part-10`.

    Raises `ConfigError` unless they are the shards of one set.
    """
    folder, found = matches(path)
    files = {file for each in found for file in (each.rglob("*") if each.is_dir() else [each]) if not file.is_dir()}
    names = sorted((file.relative_to(folder) for file in files), key=_natural_order)
    names = [name for name in names if not _is_bookkeeping(name)]
    for name in names:
        if unreadable := _UNREADABLE_DATA.search(_uncompressed(name).name):
            advice = "give its folder as `dataset`" if unreadable[1] == "arrow" else f"save it as {FORMATS}"
            raise ConfigError(f"{path}: cannot read {name}. Leave it out with a glob pattern, or {advice}.")
    shards = [name for name in names if format_of(name)]
    others = shorten(", ".join(str(name) for name in names if not format_of(name)), 200)
    if not found:
        raise ConfigError(f"{path}: no file matches this pattern.")
    if not shards:
        raise ConfigError(f"{path}: has no {FORMATS} file{f', only {others}' if others else ''}.")
    _refuse_mixed_splits(path, folder, shards)
    _refuse_mixed_formats(path, folder, shards)
    if others:
        _log.warning("%s: leaving out what is not named %s: %s.", path, FORMATS, others)
    return {str(name): folder / name for name in shards}


def _uncompressed(path: Path) -> Path:
    return path.parent / (_COMPRESSION.sub("", path.name.lower()) or path.name)


def _natural_order(name: Path) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", str(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(name)


def _is_bookkeeping(name: Path) -> bool:
    """Returns whether a file is one that the hub, Spark, git or Excel leaves beside the data."""
    is_hidden = any(part.startswith((".", "~$")) and part != ".." for part in name.parts)
    is_sparks = any(part.startswith("_") for part in (name.parent if format_of(name) else name).parts)
    return is_hidden or is_sparks or bool(_ABOUT_THE_DATA.fullmatch(name.name.lower()))


def _refuse_mixed_splits(path: Path, folder: Path, shards: list[Path]) -> None:
    """Raises `ConfigError` if the shards are of several splits, so that no run trains on its test set."""
    splits = {frozenset(_SPLIT.findall(str(name).lower())): name for name in reversed(shards)}
    if len(splits) > 1 and frozenset().union(*splits) != {"train"}:
        examples = [splits[words] for words in sorted(splits, key=lambda words: ("train" not in words, len(words)))]
        name = str(examples[0])
        pattern = name[: max((word.end() for word in _SPLIT.finditer(name)), default=len(name))] + "*"
        raise ConfigError(
            f"{path}: has several splits, such as {examples[0]} and {examples[1]}. "
            f"Choose one with a pattern, as in {folder / pattern}"
        )


def _refuse_mixed_formats(path: Path, folder: Path, shards: list[Path]) -> None:
    """Raises `ConfigError` for one shard in two formats, or a .txt or .json among others, which may be notes."""
    formats = {format_of(name): name for name in shards}
    by_stem: dict[Path, Path] = {}
    for name in shards:
        other = by_stem.setdefault(_uncompressed(name).with_suffix(""), name)
        if other == name and format_of(name) in (".txt", ".json"):
            other = next((each for suffix, each in formats.items() if suffix != format_of(name)), name)
        if other != name:
            pattern = other.with_name("*" + "".join(other.suffixes[-2 if _COMPRESSION.search(other.name) else -1 :]))
            raise ConfigError(
                f"{path}: has both {other} and {name}, which may not be shards of one set. "
                f"Choose with a pattern, as in {folder / pattern}"
            )
