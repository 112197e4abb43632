"""What a column's name means, and the cells that CSV and JSON both come down to."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pool_tuner.workloads.traces.problem import Problem

Meaning = Literal["time", "input length", "output length", "hash ids"]
Named = Mapping[Meaning, str]  # the columns that the user has chosen

LENGTHS: tuple[Meaning, Meaning] = ("input length", "output length")
FLAGS: dict[Meaning, str] = {
    "time": "--time-column",
    "input length": "--input-column",
    "output length": "--output-column",
}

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
    "(?P<stem>(arrival|request|start|unix)?time(stamp)?|arrival|(arrived|created)at|date(time)?|ts|t)"
    "(utc|unix|epoch)?(in)??"
    + "({})?".format("|".join(f"(?P<{unit}>{spellings})" for unit, spellings in _UNITS.items()))
)
_NAMES: dict[Meaning, re.Pattern[str]] = {
    "time": _TIME,
    "input length": re.compile(f"(num|n)?(input|prompt|prefill|context|request){_COUNT}|isl"),
    "output length": re.compile(f"(num|n)?(output|completion|decode|generated|response){_COUNT}|osl"),
    "hash ids": re.compile("hashids"),
}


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
    uncounted_lines: Sequence[int] = ()  # rows without token counts, which are not in the columns


def squeeze(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def last_part(name: str) -> str:
    """Of a nested key, such as usage.prompt_tokens."""
    return name.rpartition(".")[2]


def meaning_of(name: str) -> Meaning | None:
    squeezed = squeeze(name)
    return next((meaning for meaning, pattern in _NAMES.items() if pattern.fullmatch(squeezed)), None)


def time_stem(name: str) -> str | None:
    """A time's name without its unit: "requesttime" for request_time_ms."""
    match = _TIME.fullmatch(squeeze(name))
    return match["stem"] if match else None


def unit_in(time_name: str) -> str | None:
    match = _TIME.fullmatch(squeeze(time_name)) or _TIME.fullmatch(squeeze(last_part(time_name)))
    unit = next((unit for unit in _UNITS if match and match[unit]), None)
    # The s of "timestamps" is a plural, and that of "timestamp_s" a unit.
    return None if unit == "s" and re.search(r"(time|stamp|arrival|date|t)s\W*$", time_name, re.I) else unit


def positions_of(meaning: Meaning, names: Sequence[str], named: Named) -> list[int]:
    """The columns that could have this meaning. A whole name goes before the end of a nested one."""
    if meaning in named:
        return [at for at, name in enumerate(names) if squeeze(name) == squeeze(named[meaning])]
    whole = [at for at, name in enumerate(names) if meaning_of(name) == meaning]
    return whole or [at for at, name in enumerate(names) if meaning_of(last_part(name)) == meaning]


def only_one(line: int, meaning: Meaning, names: Sequence[str], positions: Sequence[int]) -> int:
    first, *others = positions
    if others:
        can_choose = meaning in FLAGS and squeeze(names[first]) != squeeze(names[others[0]])
        fix = f"Choose one with {FLAGS[meaning]}." if can_choose else "Remove or rename one."
        raise Problem(line, names[others[0]], f"and {names[first][:40]!r} both name the {meaning}. {fix}")
    return first


def no_such_column(line: int, meaning: Meaning, names: Sequence[str], named: Named) -> Problem:
    flag = FLAGS[meaning]
    if meaning in named:
        return Problem(line, ", ".join(names), f"has no column {named[meaning][:40]!r}. Correct {flag}.")
    return Problem(line, ", ".join(names), f"has no name for the {meaning}. Name that column with {flag}.")


def locate(line: int, names: Sequence[str], named: Named) -> dict[Meaning, int]:
    """The positions of the lengths, and of the hash ids if there are any. `arrivals` finds the time."""
    found: dict[Meaning, int] = {}
    for meaning in (*LENGTHS, "hash ids"):
        if positions := positions_of(meaning, names, named):
            found[meaning] = only_one(line, meaning, names, positions)
        elif meaning in LENGTHS:
            raise no_such_column(line, meaning, names, named)
    return found


def is_uncounted(input_cell: str, output_cell: str) -> bool:
    """Whether these are the lengths of a failed request, as a log writes them."""
    cells = {input_cell.strip().lower(), output_cell.strip().lower()}
    return cells == {""} or not cells.isdisjoint(("-", "null", "none"))
