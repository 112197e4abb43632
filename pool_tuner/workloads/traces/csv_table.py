"""Finds the header of delimited text, and the cells under it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

from pool_tuner.workloads.traces.arrivals import locate_time, refuse_time_like_names
from pool_tuner.workloads.traces.columns import (
    LENGTHS,
    Column,
    Meaning,
    Named,
    Table,
    is_uncounted,
    locate,
    meaning_of,
    positions_of,
    squeeze,
)
from pool_tuner.workloads.traces.problem import Problem

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_MAX_HEADER_CHARS = 20_000
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


def read_csv(text: str, named: Named) -> Table:
    source = io.StringIO(text)
    above, names, delimiter = _find_header(source, named)
    header_line = len(above) + 1
    positions = locate(header_line, names, named)
    _refuse_rows_above(above, delimiter, positions)

    input_at = positions["input length"]
    output_at = positions["output length"]
    width = len(names)
    lines: list[int] = []
    uncounted_lines: list[int] = []
    picked: list[tuple[str, ...]] = []
    first = last = names
    for line, row in _rows(source, delimiter, header_line + 1):
        if len(row) != width or not (row[input_at].isdigit() and row[output_at].isdigit()):
            if _is_filler(row):
                continue
            if len(row) != width:
                _check_width(line, row, names, first if lines else row, delimiter)
            if is_uncounted(row[input_at], row[output_at]):
                uncounted_lines.append(line)
                continue
        if not lines:
            first = row
            time_at = locate_time(header_line, names, line, row, named)
            if time_at is not None:
                positions["time"] = time_at
            pick = itemgetter(*positions.values())
        last = row
        lines.append(line)
        picked.append(pick(row))

    if not lines:
        what = "no row that has token counts" if uncounted_lines else "no rows"
        raise Problem(header_line, delimiter.join(names), f"is a header with {what} under it. Add a row a request.")
    if above and "time" not in positions and "time" not in named:
        # A header of two rows may name the time in the upper one alone.
        upper = [name for name in _split(above[-1], delimiter) if meaning_of(name) == "time"]
        refuse_time_like_names(len(above), upper)
    for cell, top in zip(last, first, strict=False):
        if squeeze(cell) in _TOTALS and cell != top:
            raise Problem(lines[-1], cell, "marks a summary, not a request. Remove the row.")
    columns = {
        meaning: Column(names[position], lines, [cells[index] for cells in picked])
        for index, (meaning, position) in enumerate(positions.items())
    }
    return Table(columns, comma_separated=delimiter == ",", uncounted_lines=uncounted_lines)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(source: Iterable[str], named: Named) -> tuple[list[str], list[str], str]:
    """The lines above the header, its names and its delimiter. `source` is left at the line after it."""
    above: list[str] = []
    nearest: tuple[list[str], list[str], str] | None = None
    for line in islice(source, _HEADER_WITHIN_LINES):
        for delimiter in _DELIMITERS:
            names = _split(line, delimiter)
            lengths = [meaning for meaning in LENGTHS if positions_of(meaning, names, named)]
            if len(lengths) == 2:
                return above, names, delimiter
            if lengths and not nearest:
                nearest = above.copy(), names, delimiter
        above.append(line)
    if nearest:
        return nearest  # `locate` says what it lacks
    number, line = next(((number, line) for number, line in enumerate(above, 1) if line.strip()), (1, ""))
    if any("\0" in line for line in above):
        raise Problem(number, line, "starts a binary file, such as a workbook or an archive. Save or unpack it as CSV.")
    raise Problem(
        number,
        line.strip(),
        f"is not a trace's header, nor is another of the first {_HEADER_WITHIN_LINES} lines. "
        "Start with a line such as timestamp,input_len,output_len, or give --input-column and --output-column.",
    )


def _refuse_rows_above(above: list[str], delimiter: str, positions: dict[Meaning, int]) -> None:
    """Sorting a file moves its header down, and the requests above it must not pass for a title."""
    lengths_at = positions["input length"], positions["output length"]
    for number, line in enumerate(above, 1):
        row = _split(line, delimiter)
        if all(at < len(row) and re.fullmatch(r"\d[\d.,\s]*", row[at]) for at in lengths_at):
            raise Problem(number, line.strip(), "looks like a request above the header. Move the header to the top.")


def _rows(source: Iterable[str], delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts. Were it not strict, an open quote would swallow the rest."""
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Problem(
            line, str(error), "stops the row that starts here. Close its quotes, or shorten its longest cell."
        ) from None


def _is_filler(row: list[str]) -> bool:
    """An empty row, a comment, or the fence around text that was copied from Markdown."""
    return not "".join(row[1:] if row and row[0].startswith(("#", "```")) else row).strip()


def _check_width(line: int, row: list[str], names: list[str], first: list[str], delimiter: str) -> None:
    """Empty cells may trail the header, or the rows from the first on. In one row, they hint at shifted cells."""
    named = max(position for position, name in enumerate(names, 1) if name.strip())
    if len(row) < named or len(row) != len(first) or "".join(row[named:]).strip():
        raise Problem(
            line,
            delimiter.join(row),
            f"has {len(row)} cell(s) where the header has {len(names)}. "
            f"Complete or remove the row, and quote any value that holds {delimiter!r}.",
        )
