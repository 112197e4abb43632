"""Which column holds the arrivals. A log has durations under like names, so the cells are read as well as the names."""

import re
from collections.abc import Sequence

from pool_tuner.workloads.traces.columns import (
    Named,
    last_part,
    no_such_column,
    only_one,
    positions_of,
    squeeze,
    time_stem,
)
from pool_tuner.workloads.traces.problem import Problem

NO_TIMES = "none"  # as --time-column

_LOG_NAMES = ("msec", "timeiso8601", "timelocal", "created")  # nginx's, the finest first, and OpenAI's
_VAGUE_STEMS = ("time", "t")
_DURATION_STEM = "requesttime"  # in nginx and in Apache
_TIME_LIKE_NAME = re.compile(r"time|stamp|arriv|epoch|^date|date$|^created$")
_CLOCK = re.compile(r"[\w\s,./:\[-]{0,30}\d:\d\d:\d\d[\w\s,.:+\]-]{0,30}")
_UNIX_TIME = re.compile(r"[1-3]\d{9}(\d{3}){0,3}([.,]\d+)?")  # 2001 to 2096, in any unit
_CHOOSE = f"Name the arrivals with --time-column, or draw them at --rate with --time-column {NO_TIMES}."


def locate_time(line: int, names: Sequence[str], row_line: int, row: Sequence[str], named: Named) -> int | None:
    """The arrivals' position, going by the names on `line` and by one request's cells. None if there are no times."""
    if "time" in named:
        return _chosen(line, names, named)
    cells = dict(enumerate(row))
    moments = [at for at, name in enumerate(names) if _is_moment(name, cells.get(at, ""))]

    def may_be_arrivals(at: int) -> bool:
        if at in moments:
            return True
        if time_stem(names[at]):
            return time_stem(names[at]) != _DURATION_STEM
        return time_stem(last_part(names[at])) not in (*_VAGUE_STEMS, _DURATION_STEM)

    if known := list(filter(may_be_arrivals, positions_of("time", names, named))):
        at = only_one(line, "time", names, known)
        if moments and at not in moments and is_vague(names[at]):
            raise Problem(line, names[at], f"and {names[moments[0]][:40]!r} may each be the arrivals. {_CHOOSE}")
        return at
    for log_name in _LOG_NAMES:
        for at in moments:
            if squeeze(last_part(names[at])) == log_name:
                return at
    if moments:
        complaint = f"in column {names[moments[0]][:40]!r} suggests arrival times, under a name that is not known."
        raise Problem(row_line, row[moments[0]], f"{complaint} {_CHOOSE}")
    refuse_time_like_names(line, [name for name in names if "." not in name])
    return None


def refuse_time_like_names(line: int, names: Sequence[str]) -> None:
    """For a trace with no time column: times under an unknown name would be lost without a word."""
    for name in names:
        if _TIME_LIKE_NAME.search(squeeze(name)):
            raise Problem(line, name, f"suggests arrival times, but may be a duration or another time. {_CHOOSE}")


def is_vague(name: str) -> bool:
    """Whether people give this name to durations too."""
    return time_stem(name) in _VAGUE_STEMS


def is_moment(cell: str) -> bool:
    """Whether this is a time of day or a Unix time, and so no duration."""
    return bool(_CLOCK.fullmatch(cell.strip()) or _UNIX_TIME.fullmatch(cell.strip()))


def _is_moment(name: str, cell: str) -> bool:
    return is_moment(cell) and not squeeze(name).endswith(("id", "seed", "hash"))


def _chosen(line: int, names: Sequence[str], named: Named) -> int | None:
    if named["time"] == NO_TIMES:
        return None
    if positions := positions_of("time", names, named):
        return only_one(line, "time", names, positions)
    raise no_such_column(line, "time", names, named)
