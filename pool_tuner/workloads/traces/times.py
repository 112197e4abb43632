"""From a column of times to seconds. The unit of a bare number is the part that can go wrong unseen."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from pool_tuner.workloads.traces.columns import Table, squeeze, unit_in
from pool_tuner.workloads.traces.dates import DateOrder, read_dates
from pool_tuner.workloads.traces.numbers import is_number, mark_note, parse_number

TimeUnit = Literal["auto", "s", "ms", "us", "ns", "days"]

_UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "days": 86_400 * 10**9}
_UNIX_NS = (10**18, 4 * 10**18)  # 2001 to 2096
_SERIAL_DAYS = (36_526, 73_050)  # 2000 to 2099, as a spreadsheet counts
_MAX_TIME = 10**20
_MOONCAKE = {"timestamp", "inputlength", "outputlength"}
_AZURE = {"contexttokens", "generatedtokens"}


def read_times_ns(table: Table, mark: str, time_unit: TimeUnit, date_order: DateOrder) -> list[int]:
    """Nanoseconds from an arbitrary origin."""
    column = table.columns["time"]
    if not is_number(column.cells[0]):
        return read_dates(column, date_order)
    values = []
    for line, cell in column:
        value = parse_number(cell, mark)
        if value is None or not -_MAX_TIME < value < _MAX_TIME:
            complaint = f"is not a time like that on line {column.lines[0]}{mark_note(cell, mark)}."
            raise column.problem(line, cell, f"{complaint} Correct it, or remove the row.")
        values.append(value)
    if min(values) >= 10**9 and all(isinstance(value, Decimal) and value % 1000 == 0 for value in values):
        _refuse_rounded(table)
    unit = time_unit if time_unit != "auto" else unit_in(column.name) or _infer_unit(table, values)
    return [round(value * _UNIT_NS[unit]) for value in values]


def _refuse_rounded(table: Table) -> None:
    """A spreadsheet saves a Unix time as it shows it, 1.70016E+12, and whole hours of requests then coincide."""
    column = table.columns["time"]
    if all("e" in cell.lower() and len(cell.strip()) <= len("1.70016E+12") for cell in column.cells):
        raise column.problem(
            column.lines[0], column.cells[0], "has lost its last digits. Save the times as numbers in full."
        )


def _infer_unit(table: Table, values: Sequence[int | Decimal]) -> str:
    column = table.columns["time"]
    names = {squeeze(other.name) for other in table.columns.values()}
    earliest, latest = min(values), max(values)
    span = latest - earliest

    def ask(value: int | Decimal, doubt: str, choices: str) -> Exception:
        at = values.index(value)
        return column.problem(column.lines[at], column.cells[at], f"{doubt}. Pass --time-unit {choices}.")

    if not span:
        return "s"  # every unit gives the same offsets
    unix_unit = _unix_unit(latest)
    if unix_unit and _unix_unit(earliest) == unix_unit:
        return unix_unit
    if latest * _UNIT_NS["s"] >= _UNIX_NS[0]:
        if earliest * 100 < latest:
            doubt = f"and the time on line {column.lines[values.index(latest)]} would be decades apart in seconds"
            raise ask(earliest, doubt, "with the unit of both, or correct the one that is wrong")
        raise ask(latest, "is too large for seconds, and the column does not hold Unix times", "s, ms, us or ns")
    whole = not any(value % 1 for value in values)
    if _SERIAL_DAYS[0] <= earliest <= latest <= _SERIAL_DAYS[1] and (names >= _AZURE or (not whole and span < 31)):
        raise ask(earliest, "may be a date that a spreadsheet turned into a count of days", "days, or s for seconds")
    if names >= _MOONCAKE:
        if "hash ids" in table.columns:
            if whole:
                return "ms"
            fraction = next(value for value in values if value % 1)
            raise ask(fraction, "has a fraction, which Mooncake's milliseconds never have", "s or ms")
        if whole and span >= 1000:
            raise ask(latest, "may be in seconds or, as these are Mooncake's names, in milliseconds", "s or ms")
    return "s"


def _unix_unit(value: int | Decimal) -> str | None:
    return next((unit for unit in ("s", "ms", "us", "ns") if _UNIX_NS[0] <= value * _UNIT_NS[unit] < _UNIX_NS[1]), None)
