"""What a column's name means, and the cells that CSV and JSON both come down to."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pool_tuner.traces.problem import Problem

Meaning = Literal["time", "input length", "output length", "hash ids"]

# The patterns match a name as `squeeze` leaves it.
_COUNT = "(len|length|tokens|toks|tokencount|tokenlen|tokenlength)(tokens)?"
_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uμ]s|usecs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanoseconds?",
    "days": "days",
}
_TIME = re.compile(
    "((arrival|request|start|unix)?time(stamp)?|arrival|(arrived|created)at|date(time)?|ts|t)(utc|unix|epoch)?(in)??"
    + "({})?".format("|".join(f"(?P<{unit}>{spellings})" for unit, spellings in _UNITS.items()))
)
_NAMES: dict[Meaning, re.Pattern[str]] = {
    "time": _TIME,
    "input length": re.compile(f"(num|n)?(input|prompt|prefill|context|request){_COUNT}|isl"),
    "output length": re.compile(f"(num|n)?(output|completion|decode|generated|response){_COUNT}|osl"),
    "hash ids": re.compile("hashids"),
}
_TIME_LIKE_NAME = re.compile(r"time|stamp|arriv|epoch|^date|date$")
_TIME_LIKE_VALUE = re.compile(r"[\w\s,./-]{0,30}\d:\d\d:\d\d[\w\s,.:+-]{0,30}")


@dataclass(frozen=True)
class Column:
    name: str  # as the file spells it
    lines: Sequence[int]
    cells: Sequence[str]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return zip(self.lines, self.cells, strict=True)

    def problem(self, line: int, cell: str, complaint: str) -> Problem:
        return Problem(line, cell, f"in column {self.name.strip()[:40]!r} {complaint}")


@dataclass(frozen=True)
class Table:
    columns: dict[Meaning, Column]  # both lengths at least, and one row or more
    comma_separated: bool  # JSON too. Such a file's 1.234 has a decimal point.


def squeeze(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def meaning_of(name: str) -> Meaning | None:
    squeezed = squeeze(name)
    return next((meaning for meaning, pattern in _NAMES.items() if pattern.fullmatch(squeezed)), None)


def unit_in(time_name: str) -> str | None:
    match = _TIME.fullmatch(squeeze(time_name))
    unit = next((unit for unit in _UNITS if match and match[unit]), None)
    # The s of "timestamps" is a plural, and that of "timestamp_s" a unit.
    return None if unit == "s" and re.search(r"(time|stamp|arrival|date|t)s\W*$", time_name, re.I) else unit


def locate(line: int, names: Sequence[str]) -> dict[Meaning, int]:
    """The position of each column that has a meaning."""
    found: dict[Meaning, int] = {}
    for position, name in enumerate(names):
        if meaning := meaning_of(name):
            if meaning in found:
                other = names[found[meaning]][:40]
                raise Problem(line, name, f"and {other!r} both name the {meaning}. Remove or rename one.")
            found[meaning] = position
    for needed, usual in ("input length", "input_len"), ("output length", "output_len"):
        if needed not in found:
            raise Problem(line, ", ".join(names), f"has no name for the {needed}. Call that column {usual}.")
    return found


def refuse_unnamed_times(line: int, names: Sequence[str] = (), values: Sequence[str] = ()) -> None:
    """For a trace with no time column: times under an unknown name would be lost without a word."""
    suspects = [name for name in names if _TIME_LIKE_NAME.search(squeeze(name))]
    suspects += [value for value in values if _TIME_LIKE_VALUE.fullmatch(value)]
    if suspects:
        raise Problem(
            line,
            suspects[0],
            "suggests arrival times, but no column has a known name for them. "
            "Call that column timestamp (or timestamp_ms), or remove it.",
        )
