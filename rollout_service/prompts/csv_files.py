"""Prompts in CSV or TSV, with any usual delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records, normalize
from rollout_service.prompts.text_files import read_lines

_HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class _Header:
    """One line, split at one delimiter."""

    line: int  # counted from 1
    delimiter: str
    names: list[str]

    def has_column(self, column: str) -> bool:
        return any(normalize(name.partition(".")[0]) == normalize(column) for name in self.names)

    def plausibility(self) -> int:
        """A title may hold the column's name too, but has fewer cells that read like names."""
        filled = sum(name != "" for name in self.names)
        identifiers = sum(name.isidentifier() for name in self.names)
        return filled + identifiers


def read_records(path: Path, column: str) -> Records:
    """`column` is one that the header must have. It tells the header from a title above it."""
    csv.field_size_limit(MAX_ROW_BYTES)
    header = _find_header(path, column)
    names = header.names
    lines = _lines_below(path, header)
    if header.delimiter == "\t" and not _is_quoted(path, header):
        reader = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    needed = max(index for index, name in enumerate(names) if name) + 1  # unnamed columns at the end may be missing
    line = header.line + 1  # where the next row begins, since a quoted cell may span lines
    try:
        for unstripped in reader:
            cells = [cell.strip() for cell in unstripped]
            if any(cells[len(names) :]) or (any(cells) and len(cells) < needed):
                raise ConfigError(
                    f"{path}, line {line}: has {len(cells)} cells where the header has {needed}. "
                    f"A cell that holds {header.delimiter!r} or a line break needs double quotes around it."
                )
            if any(cells) and cells != names:  # files that were joined repeat the header
                yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: badly quoted ({error}). Double any quote inside a cell.") from None


def _lines_below(path: Path, header: _Header) -> Iterator[str]:
    return itertools.islice(read_lines(path), header.line, None)


def _is_quoted(path: Path, header: _Header) -> bool:
    """Some tools quote TSV cells as CSV does. Others never do, and a cell of theirs may begin with a quote."""
    try:
        rows = csv.reader(_lines_below(path, header), delimiter="\t", strict=True)
        quotes_join_rows = any("\n" in cell and "\t" in cell for cells in rows for cell in cells)
    except csv.Error:
        return False
    tab_counts = {line.count("\t") for line in _lines_below(path, header) if line.strip()}
    each_line_is_a_row = len(tab_counts) == 1
    return not (quotes_join_rows and each_line_is_a_row)


def _find_header(path: Path, column: str) -> _Header:
    head = list(itertools.islice(read_lines(path), _HEADER_WITHIN_LINES))
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"  # the earlier one wins a tie
    candidates = []
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            candidate = _Header(number, delimiter, _cells(line, delimiter))
            if candidate.has_column(column):
                candidates.append(candidate)
    if not candidates:
        raise _no_header(path, column, head)
    header = max(candidates, key=_Header.plausibility)
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise ConfigError(f"{path}, line {header.line}: two columns are called {name!r}.")
    return header


def _no_header(path: Path, column: str, head: list[str]) -> ConfigError:
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        return ConfigError(f"{path}: has no prompts.")
    return ConfigError(
        f"{path}: no header with a column {column!r} in its first {_HEADER_WITHIN_LINES} lines, which begin "
        f"{shorten(first, 80)!r}. Add a header, or set prompt_field to the column's name."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]
