"""Finds the header of delimited text, and takes the cells under it.

Rows are split by the `csv` module in strict mode. `pandas.read_csv` would pad a row that was cut short, and would let
a stray quote swallow the rows after it, both silently.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pool_tuner.workloads.traces.columns import (
    LENGTHS,
    Column,
    Table,
    candidates_for,
    find_columns,
    is_failed_request,
    normalize,
    role_of,
)
from pool_tuner.workloads.traces.errors import TraceError
from pool_tuner.workloads.traces.time_column import find_time_column, refuse_time_like_names
from pool_tuner.workloads.traces.trace import ChosenColumns, ColumnRole

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_MAX_HEADER_CHARS = 20_000
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    lines_above: list[str]

    @property
    def line(self) -> int:
        return len(self.lines_above) + 1


def read_csv(text: str, chosen: ChosenColumns) -> Table:
    source = io.StringIO(text)
    header = _find_header(source, chosen)
    positions = find_columns(header.line, header.names, chosen)
    _refuse_requests_above(header, positions)

    lines: list[int] = []
    failed_lines: list[int] = []
    cells: dict[ColumnRole, list[str]] = {"time": [], **{role: [] for role in positions}}
    first_row: list[str] = []
    last_row: list[str] = []
    for line, row in _rows(source, header):
        if len(row) != len(header.names):
            _check_width(line, row, header, first_row or row)
        if is_failed_request(row[positions["input length"]], row[positions["output length"]]):
            failed_lines.append(line)
            continue
        if not first_row:
            first_row = row
            time_at = find_time_column(header.line, header.names, line, row, chosen)
            if time_at is not None:
                positions["time"] = time_at
        last_row = row
        lines.append(line)
        for role, at in positions.items():
            cells[role].append(row[at])

    if not lines:
        what = "no row that has token counts" if failed_lines else "no rows"
        names = header.delimiter.join(header.names)
        raise TraceError(header.line, names, f"is a header with {what} under it. Add a row a request.")
    if "time" not in positions and "time" not in chosen:
        _refuse_time_in_upper_header(header)
    _refuse_summary_row(lines[-1], last_row, first_row)
    columns = {role: Column(header.names[at], lines, cells[role]) for role, at in positions.items()}
    return Table(columns, comma_separated=header.delimiter == ",", failed_lines=failed_lines)


def _find_header(source: Iterable[str], chosen: ChosenColumns) -> _Header:
    """The first line that names both lengths. `source` is left at the line after it."""
    above: list[str] = []
    incomplete: _Header | None = None
    for line in islice(source, _HEADER_WITHIN_LINES):
        delimiters = "" if "\0" in line else _DELIMITERS  # a line with a NUL is not text
        for delimiter in delimiters:
            names = _split(line, delimiter)
            lengths = [role for role in LENGTHS if candidates_for(role, names, chosen)]
            if len(lengths) == 2:
                return _Header(names, delimiter, above)
            if lengths and not incomplete:
                incomplete = _Header(names, delimiter, above.copy())
        above.append(line)
    if incomplete:
        return incomplete  # `find_columns` will say which name it lacks
    raise _no_header(above)


def _no_header(lines: list[str]) -> TraceError:
    not_blank = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    number, first = next(not_blank, (1, ""))
    if any("\0" in line for line in lines):
        return TraceError(
            number,
            first,
            "starts a binary file, such as a workbook or an archive, or text that is neither UTF-8 nor "
            "UTF-16 with a byte order mark. Save or unpack it as CSV in UTF-8.",
        )
    return TraceError(
        number,
        first.strip(),
        f"is not a trace's header, nor is another of the first {_HEADER_WITHIN_LINES} lines. "
        "Start with a line such as timestamp,input_len,output_len, or give --input-column and --output-column.",
    )


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True), [])


def _rows(source: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not filler, with the line on which it starts."""
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            if not _is_filler(row):
                yield line, row
            line = header.line + 1 + reader.line_num
    except csv.Error as error:
        complaint = "stops the row that starts here. Close its quotes, or shorten its longest cell."
        raise TraceError(line, str(error), complaint) from None


def _is_filler(row: list[str]) -> bool:
    """Whether this is an empty row, a comment, or the fence around text that was copied from Markdown."""
    if row and row[0].startswith(("#", "```")):
        row = row[1:]
    return not "".join(row).strip()


def _check_width(line: int, row: list[str], header: _Header, first_row: list[str]) -> None:
    """Empty cells may trail the header, or all the rows. In a single row, they hint at shifted cells."""
    num_named = max(position for position, name in enumerate(header.names, 1) if name.strip())
    has_extra_values = bool("".join(row[num_named:]).strip())
    if len(row) < num_named or len(row) != len(first_row) or has_extra_values:
        raise TraceError(
            line,
            header.delimiter.join(row),
            f"has {len(row)} cell(s) where the header has {len(header.names)}. "
            f"Complete or remove the row, and quote any value that holds {header.delimiter!r}.",
        )


def _refuse_requests_above(header: _Header, positions: dict[ColumnRole, int]) -> None:
    """Sorting a file moves its header down, and the requests above it must not pass for a title."""
    lengths_at = [positions[role] for role in LENGTHS]
    for number, line in enumerate(header.lines_above, 1):
        row = _split(line, header.delimiter)
        if all(at < len(row) and re.fullmatch(r"\d[\d.,\s]*", row[at]) for at in lengths_at):
            raise TraceError(number, line.strip(), "looks like a request above the header. Move the header to the top.")


def _refuse_time_in_upper_header(header: _Header) -> None:
    """A header of two rows may name the time only in the upper one."""
    if header.lines_above:
        upper_names = _split(header.lines_above[-1], header.delimiter)
        refuse_time_like_names(header.line - 1, [name for name in upper_names if role_of(name) == "time"])


def _refuse_summary_row(line: int, last_row: list[str], first_row: list[str]) -> None:
    for cell, top_cell in zip(last_row, first_row, strict=False):
        if normalize(cell) in _TOTALS and cell != top_cell:
            raise TraceError(line, cell, "marks a summary, not a request. Remove the row.")
