"""Finds the column of arrival times.

A log has durations under similar names, so the first request's cells are looked at as well as the names.
"""

import re
from collections.abc import Sequence

from pool_tuner.workloads.traces.columns import (
    candidates_for,
    last_part,
    no_such_column,
    normalize,
    only_candidate,
    time_name_without_unit,
)
from pool_tuner.workloads.traces.errors import TraceError
from pool_tuner.workloads.traces.trace import ChosenColumns

NO_TIMES = "none"  # as the value of --time-column

_LOG_NAMES = ("msec", "timeiso8601", "timelocal", "created")  # nginx's, the finest first, then OpenAI's
_VAGUE_NAMES = ("time", "t")
_DURATION_NAME = "requesttime"  # in nginx and in Apache
_TIME_LIKE_NAME = re.compile(r"time|stamp|arriv|epoch|^date|date$|^created$")
_TIME_OF_DAY = re.compile(r"[\w\s,./:\[-]{0,30}\d:\d\d:\d\d[\w\s,.:+\]-]{0,30}")
_UNIX_TIME = re.compile(r"[1-3]\d{9}(\d{3}){0,3}([.,]\d+)?")  # 2001 to 2096, in any unit
_FIX = f"Name the arrivals with --time-column, or draw them at --rate with --time-column {NO_TIMES}."


def find_time_column(
    names_line: int, names: Sequence[str], row_line: int, row: Sequence[str], chosen: ChosenColumns
) -> int | None:
    """The position of the arrival times, going by the names and one request's cells. None if there are no times."""
    if "time" in chosen:
        return _find_chosen(names_line, names, chosen)
    timestamps = _columns_with_timestamps(names, row)

    candidates = [at for at in candidates_for("time", names, chosen) if at in timestamps or _names_arrivals(names[at])]
    if candidates:
        at = only_candidate(names_line, "time", names, candidates)
        if timestamps and at not in timestamps and may_name_a_duration(names[at]):
            rival = names[timestamps[0]][:40]
            raise TraceError(names_line, names[at], f"and {rival!r} may each be the arrivals. {_FIX}")
        return at

    for log_name in _LOG_NAMES:
        for at in timestamps:
            if normalize(last_part(names[at])) == log_name:
                return at

    if timestamps:
        at = timestamps[0]
        complaint = f"in column {names[at][:40]!r} suggests arrival times, under a name that is not known."
        raise TraceError(row_line, row[at], f"{complaint} {_FIX}")
    refuse_time_like_names(names_line, [name for name in names if "." not in name])
    return None


def refuse_time_like_names(line: int, names: Sequence[str]) -> None:
    """Call this when no time column was found. Times under an unknown name would otherwise be dropped silently."""
    for name in names:
        if _TIME_LIKE_NAME.search(normalize(name)):
            raise TraceError(line, name, f"suggests arrival times, but may be a duration or another time. {_FIX}")


def may_name_a_duration(name: str) -> bool:
    return time_name_without_unit(name) in _VAGUE_NAMES


def is_timestamp(cell: str) -> bool:
    """Whether this is a time of day or a Unix time, and so not a duration."""
    cell = cell.strip()
    return bool(_TIME_OF_DAY.fullmatch(cell) or _UNIX_TIME.fullmatch(cell))


def _find_chosen(line: int, names: Sequence[str], chosen: ChosenColumns) -> int | None:
    if chosen["time"] == NO_TIMES:
        return None
    candidates = candidates_for("time", names, chosen)
    if not candidates:
        raise no_such_column(line, "time", names, chosen)
    return only_candidate(line, "time", names, candidates)


def _columns_with_timestamps(names: Sequence[str], row: Sequence[str]) -> list[int]:
    """An id, a seed or a hash can look like a Unix time, so those are left out."""
    return [
        at
        for at, (name, cell) in enumerate(zip(names, row, strict=False))
        if is_timestamp(cell) and not normalize(name).endswith(("id", "seed", "hash"))
    ]


def _names_arrivals(name: str) -> bool:
    """Whether a time's name alone is enough. A nested "time", such as timings.time, is usually a duration."""
    whole_name = time_name_without_unit(name)
    if whole_name:
        return whole_name != _DURATION_NAME
    return time_name_without_unit(last_part(name)) not in (*_VAGUE_NAMES, _DURATION_NAME)
