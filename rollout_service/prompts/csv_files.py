"""Reads prompts from CSV or TSV, with any usual delimiter, and perhaps a title above the header.

The delimiter is the one that splits the prompt's column out of the header. `csv.Sniffer` does not know that name, and
is misled by the commas and quotes in prompts.
"""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records, normalize
from rollout_service.prompts.text_files import ROW_TOO_LARGE, TextFile

_HEADER_WITHIN_LINES = 30
_HEADER_CHARACTERS = 2**16
_INDENTATION = re.compile(r"\n\t+")  # in a quoted cell of code, these tabs part no cells


@dataclass(frozen=True)
class _Header:
    """A line that may be the table's header, split at one delimiter."""

    line: int  # counted from 1
    delimiter: str
    text: str

    @functools.cached_property
    def names(self) -> list[str]:
        return next(self.rows_in([self.text]), [])

    @functools.cached_property
    def needed(self) -> int:
        """The number of cells that a row must have. Unnamed columns at the end may be missing."""
        return max(index for index, name in enumerate(self.names) if name) + 1

    def rows_in(self, lines: list[str]) -> Iterator[list[str]]:
        """Splits these lines at this header's delimiter, and yields the rows that are not empty."""
        for cells in csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True):
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield stripped

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.needed and not any(cells[len(self.names) :])

    def position_of(self, column: str) -> int | None:
        fields = [name and normalize(name.partition(".")[0]) for name in self.names]
        return fields.index(normalize(column)) if normalize(column) in fields else None

    def misfit(self, column: str) -> tuple[int, int]:
        """Returns a sort key for this split of the header line, by which the likeliest delimiter comes first.

        A wrong delimiter leaves the next name attached to `column`, as in `prompt.text;id`, so a shorter name wins.
        """
        return len(self.names[self.position_of(column) or 0]), -sum(map(str.isidentifier, self.names))


class _RowLines:
    """The lines below the header, for `csv.reader`. It keeps the text of the current row, and limits its size."""

    def __init__(self, file: TextFile, header: _Header) -> None:
        self._file = file
        self._header = header
        self._row = io.StringIO()

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(_lines_below(self._file, self._header), self._header.line + 1):
            self._row.write(line)
            if self._row.tell() > MAX_ROW_BYTES:
                raise csv.Error(f"by line {number} the row has not ended, and {ROW_TOO_LARGE}")
            yield line

    def end_row(self) -> str:
        """Returns the row that was just read as the file has it, and begins the next."""
        typed = self._row.getvalue()
        self._row = io.StringIO()
        return typed


def read_records(file: TextFile, column: str) -> Records:
    """Yields a table's rows as dicts. `column` is a name in the header, which tells it from a title above it."""
    csv.field_size_limit(MAX_ROW_BYTES)
    header = _find_header(file, column)
    if header is None:
        return
    names = header.names
    lines = _RowLines(file, header)
    if header.delimiter == "\t" and not _is_quoted(file, header):
        reader = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1  # where the next row begins, since a quoted cell may span lines
    try:
        for unstripped in reader:
            next_line = header.line + reader.line_num + 1
            typed = lines.end_row()
            cells = [cell.strip() for cell in unstripped]
            if any(cells) and not header.fits(cells):
                raise ConfigError(
                    f"{file.path}, line {line}: has {len(cells)} cells where the header has {header.needed}. "
                    f"A cell that holds {header.delimiter!r} or a line break needs double quotes around it."
                )
            if any(cells) and cells != names:  # files that were joined repeat the header
                if cells != unstripped:
                    cells = [cell if _in_quotes(cell) in typed else cell.strip() for cell in unstripped]
                yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = next_line
    except csv.Error as error:
        raise ConfigError(
            f"{file.path}, line {line}: badly quoted ({error}). Double any quote inside a cell."
        ) from None


def _in_quotes(cell: str) -> str:
    """Returns a cell as a file would quote it. `csv.reader` does not say which cells were quoted."""
    return '"' + cell.replace('"', '""') + '"'


def _lines_below(file: TextFile, header: _Header) -> Iterator[str]:
    return itertools.islice(file.lines(), header.line, None)


def _is_quoted(file: TextFile, header: _Header) -> bool:
    """Returns whether a TSV file quotes cells as CSV does. If not, a cell may simply begin with a quote."""
    lines = _RowLines(file, header)
    try:
        for cells in csv.reader(lines, delimiter="\t", strict=True):
            lines.end_row()
            if any("\n" in cell and "\t" in _INDENTATION.sub("", cell) for cell in cells):
                break  # quotes have joined what may be two rows
        else:
            return True
    except csv.Error:
        return False
    tab_counts = {line.count("\t") for line in _lines_below(file, header) if line.strip()}
    each_line_is_a_row = len(tab_counts) == 1
    return not each_line_is_a_row


def _find_header(file: TextFile, column: str) -> _Header | None:
    """Returns the first line that has the column and is not a title, or None if the file is empty."""
    head = [line[: _HEADER_CHARACTERS + 1] for line in itertools.islice(file.lines(), _HEADER_WITHIN_LINES)]
    delimiters = "\t,;|" if ".tsv" in file.path.name.lower() else ",;\t|"  # the earlier one wins a tie
    header = None
    for number, text in enumerate(head, 1):
        splits = [_Header(number, delimiter, text) for delimiter in delimiters]
        if candidates := [each for each in splits if each.position_of(column) is not None]:
            candidate = min(candidates, key=lambda each: each.misfit(column))
            if header is None or _is_title(header, candidate, head, column):
                header = candidate
    if header is None:
        _refuse_unless_empty(file, column, head)
        return None
    if len(header.text) > _HEADER_CHARACTERS:
        raise ConfigError(f"{file.path}, line {header.line}: a header may have at most {_HEADER_CHARACTERS >> 10} KiB.")
    for name, count in collections.Counter(header.names).items():
        if name and count > 1:
            raise ConfigError(f"{file.path}, line {header.line}: two columns are called {name!r}.")
    return header


def _is_title(upper: _Header, lower: _Header, head: list[str], column: str) -> bool:
    """Returns whether `upper` is only a title above the header `lower`. Otherwise `lower` is one of its rows."""
    fitting = [lower.fits(cells) for cells in lower.rows_in(head[lower.line :])]
    if lower.needed == 1 or 2 * sum(fitting) <= len(fitting):
        return False
    if upper.needed == 1:
        return True
    is_set_off = not any(upper.rows_in(head[lower.line - 2 : lower.line - 1]))  # by an empty line
    if is_set_off and not upper.fits(lower.names):
        return True
    between = upper.rows_in(head[upper.line : lower.line - 1])
    if any(upper.fits(cells) and any(cells[1:]) for cells in between):
        return False
    if upper.delimiter != lower.delimiter or not upper.fits(lower.names):
        return True
    if any(character.isdigit() for character in lower.text) or not any(" " in name for name in upper.names):
        return False  # a row, or a header of single words
    is_padded = lower.needed > upper.needed  # as a spreadsheet pads a title
    reads_as_prose = f"{upper.delimiter} " in upper.text and f"{upper.delimiter} " not in lower.text
    return is_padded or (reads_as_prose and upper.position_of(column) == lower.position_of(column))


def _refuse_unless_empty(file: TextFile, column: str, head: list[str]) -> None:
    file.refuse_if_garbled()
    if first := next((line.strip() for line in head if line.strip()), None):
        raise ConfigError(
            f"{file.path}: no header with a column {column!r} in its first {_HEADER_WITHIN_LINES} lines, which begin "
            f"{shorten(first, 80)!r}. Add a header, or set prompt_field to the column's name."
        )
