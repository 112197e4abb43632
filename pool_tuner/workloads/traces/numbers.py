"""Numbers, with either decimal mark and with thousands separators."""

import re
from decimal import Decimal

from pool_tuner.workloads.traces.columns import Column, Table

_MAX_TOKENS = 20_000_000  # above any model's context
_MAX_CHARS = 40
_MAX_DIGITS = 24  # before the mark. Decimal's remainder raises beyond 28.


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{other}\s'\u2019]\d{{3}})+|\d+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,3}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_GROUPING = {".": re.compile(r"[,\s'\u2019]"), ",": re.compile(r"[.\s'\u2019]")}


def parse_number(cell: str, mark: str) -> int | Decimal | None:
    """Exact, as a float cannot hold a Unix time in nanoseconds. `mark` is the decimal mark."""
    cell = cell.strip()
    if len(cell) > _MAX_CHARS:
        return None
    if cell.isdecimal():
        return int(cell)
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    value = Decimal(_GROUPING[mark].sub("", cell).replace(",", "."))
    return value if value.adjusted() < _MAX_DIGITS else None


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in _PATTERNS)


def decimal_mark(table: Table) -> str:
    """The file's one decimal mark, from the first cell that only one mark explains.

    "0,5" settles it, and so does "1.234" as a length, which is whole. "1.234" as a time does not.
    """
    doubt = None
    for meaning in "time", "input length", "output length":
        column = table.columns.get(meaning)
        if not column or not is_number(column.cells[0]):
            continue
        some_bare = any(map(str.isdecimal, column.cells))
        for line, cell in column:
            if "." not in cell and "," not in cell:
                continue
            readings = {mark: value for mark in _PATTERNS if (value := parse_number(cell, mark)) is not None}
            if len(readings) == 1:
                return next(iter(readings))
            if not readings:
                continue  # reported when the column is read
            if table.comma_separated and "," not in cell:
                return "."
            as_decimal, as_thousands = sorted(readings, key=lambda mark: mark not in cell)
            # A format that wrote 1 as "1.000" would leave no length bare.
            if meaning != "time" and (readings[as_decimal] % 1 or some_bare):
                return as_thousands
            doubt = doubt or column.problem(
                line,
                cell,
                f"may be {readings[as_decimal]} or {readings[as_thousands]}, and no other cell tells which. "
                "Save the file with decimal points, commas between cells and no thousands separators.",
            )
    if doubt:
        raise doubt
    return "."


def read_lengths(column: Column, mark: str) -> list[int]:
    lengths = []
    for line, cell in column:
        value = parse_number(cell, mark)
        if value is None or not 0 <= value <= _MAX_TOKENS or value % 1:
            raise column.problem(
                line,
                cell,
                f"is not a whole number of tokens from 0 to {_MAX_TOKENS:,}{mark_note(cell, mark)}. "
                "Correct it, or remove the row.",
            )
        lengths.append(int(value))
    return lengths


def mark_note(cell: str, mark: str) -> str:
    """For a message about a cell that might be right in a file with the other mark."""
    return f" (this file's decimal mark is {mark!r})" if is_number(cell) and re.search("[.,]", cell) else ""
