"""Times that are written as dates."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from typing import Literal

from dateutil import parser, tz

from pool_tuner.workloads.traces.columns import Column
from pool_tuner.workloads.traces.problem import Problem

DateOrder = Literal["auto", "dmy", "mdy"]

_MAX_CHARS = 80
_MICROSECOND = timedelta(microseconds=1)
_PAST_THE_HOUR = re.compile(r"(?<=\d):([0-5]\d):([0-5]\d(?:[.,]\d+)?)(?![\d:])")
_IN_FIGURES = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_ACCESS_LOG = re.compile(r"^(\d\d)/([A-Za-z]{3})/(\d{4}):")  # 02/Mar/2026:09:00:00 +0000
_SECONDS = re.compile(r"\d:\d\d:\d\d|T\d{6}")
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)


def read_dates(column: Column, date_order: DateOrder) -> list[int]:
    """Nanoseconds from the first row. Under "auto", every order that fits all rows must give the same ones."""
    orders: list[str] = [date_order]
    if date_order == "auto":
        orders = ["dmy", "mdy", "ymd"] if any(map(_IN_FIGURES.search, column.cells)) else ["dmy"]
    readings, problems = [], []
    for order in orders:
        try:
            readings.append(_offsets_ns(column, order))
        except Problem as problem:
            problems.append(problem)
    if not readings:
        raise max(problems, key=lambda problem: problem.line)  # the order that fits longest is the likely one
    for other in readings[1:]:
        for (line, cell), one_ns, other_ns in zip(column, readings[0], other, strict=True):
            if one_ns != other_ns:
                raise column.problem(
                    line, cell, "fits more than one order of day, month and year. Pass --date-order dmy or mdy."
                )
    if len(column.cells) > 1:
        _require_seconds(column)
    return readings[0]


def _require_seconds(column: Column) -> None:
    if not any(map(_SECONDS.search, column.cells)):
        raise column.problem(
            column.lines[0],
            column.cells[0],
            "has no seconds, nor has any other row, so requests would arrive in bursts. "
            "Use the original file, or save the times as yyyy-mm-dd hh:mm:ss.000.",
        )


def _offsets_ns(column: Column, order: str) -> list[int]:
    parse_hour = cache(lambda text: _parse_spelled(text, order))
    origin = None
    offsets = []
    for line, cell in column:
        try:
            moment = _parse(cell.strip(), parse_hour)
        except (ValueError, ArithmeticError):
            in_order = " in the order of --date-order or of the rows above" if _IN_FIGURES.search(cell) else ""
            raise column.problem(
                line,
                cell,
                f"is not a full date and time{in_order}. "
                "Write it as 2023-11-16 18:15:46.68 (any zone as +01:00), or give every time as a number.",
            ) from None
        origin = origin or moment
        if (moment.tzinfo is None) != (origin.tzinfo is None):
            complaint = f"and the time on line {column.lines[0]} do not both have a UTC offset. Give all one, or none."
            raise column.problem(line, cell, complaint)
        offsets.append((moment - origin) // _MICROSECOND * 1000)
    return offsets


def _parse(cell: str, parse_hour: Callable[[str], datetime]) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if len(cell) > _MAX_CHARS:
            raise
    cell = _ACCESS_LOG.sub(r"\1 \2 \3 ", cell.strip("[]"))
    # dateutil is a hundred times slower, so it sees each hour once and the minutes and seconds are added here.
    past = _PAST_THE_HOUR.search(cell)
    if not past:
        return parse_hour(cell)
    hour = parse_hour(f"{cell[: past.start()]}:00:00{cell[past.end() :]}")
    return hour + timedelta(minutes=int(past[1]), seconds=float(past[2].replace(",", ".")))


def _parse_spelled(text: str, order: str) -> datetime:
    def as_iso(date: re.Match[str]) -> str:
        parts = dict(zip(order, date.group(1, 3, 4), strict=True))
        year = int(parts["y"]) + (2000 if len(parts["y"]) == 2 else 0)
        if len(parts["y"]) == 1:
            raise ValueError(text)
        return datetime(year, int(parts["m"]), int(parts["d"])).date().isoformat()

    # dateutil takes an order as a hint that one row may overrule, and reads GMT+1 as POSIX does, an hour behind.
    text = re.sub(r"(?:UTC|GMT)(?=[+-])", "", _IN_FIGURES.sub(as_iso, text))
    # It also fills in what is missing, which two different defaults bring to light.
    moment, again = (parser.parse(text, default=default, tzinfos=_zone) for default in _DEFAULTS)
    if moment != again:
        raise ValueError(text)
    moment.utcoffset()  # raises for an offset of a day or more
    return moment


def _zone(name: str | None, offset_s: int | None) -> tz.tzoffset | None:
    if name and offset_s is None:
        raise ValueError(name)  # CST, IST and others each stand for several zones
    return None if offset_s is None else tz.tzoffset(None, offset_s)
