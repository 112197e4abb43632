"""From a file to its requests: text, then cells, then values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from pool_tuner.report.terminal import number
from pool_tuner.workloads.traces.arrivals import NO_TIMES, is_moment, is_vague
from pool_tuner.workloads.traces.columns import Meaning, Named, Table
from pool_tuner.workloads.traces.csv_table import read_csv
from pool_tuner.workloads.traces.dates import DateOrder
from pool_tuner.workloads.traces.hash_ids import read_hash_ids
from pool_tuner.workloads.traces.json_table import json_start, read_json
from pool_tuner.workloads.traces.numbers import decimal_mark, read_lengths
from pool_tuner.workloads.traces.problem import Problem
from pool_tuner.workloads.traces.text import read_text
from pool_tuner.workloads.traces.times import TimeUnit, read_times_ns
from serving_core.errors import SetupError


@dataclass(frozen=True)
class Row:
    line: int  # in the file, from 1
    at_s: float  # since the earliest row; 0.0 for all when the trace has no times
    input_len: int  # >= 1
    output_len: int  # >= 1
    hash_ids: tuple[int, ...] = ()  # one id a 512-token block; equal ids share KV


@dataclass(frozen=True)
class Trace:
    rows: tuple[Row, ...]  # sorted by time, stable; never empty
    timed: bool  # False: the file has no time column
    empty_lines: tuple[int, ...]  # rows with a length of 0 or none, as logs have for failures; not among `rows`
    notes: tuple[str, ...] = field(default=(), compare=False)  # how it was read, for the user to check


def read_trace(
    path: Path, *, time_unit: TimeUnit = "auto", date_order: DateOrder = "auto", named: Named | None = None
) -> Trace:
    """Reads the file once, so it may be a pipe. What is wrong or ambiguous in it raises `SetupError`."""
    try:
        return _trace(_table(read_text(path), named or {}), time_unit, date_order, "time" in (named or {}))
    except Problem as problem:
        raise SetupError(f"{path}, {problem}") from None
    except MemoryError:
        raise SetupError(f"{path}: too large for this machine's memory. Give a part of it.") from None


def _table(text: str, named: Named) -> Table:
    start = json_start(text)
    return read_csv(text, named) if start is None else read_json(text, start, named)


def _trace(table: Table, time_unit: TimeUnit, date_order: DateOrder, time_is_named: bool) -> Trace:
    columns, mark = table.columns, decimal_mark(table)
    lines = columns["input length"].lines
    inputs = read_lengths(columns["input length"], mark)
    outputs = read_lengths(columns["output length"], mark)
    timed = "time" in columns
    times_ns = read_times_ns(table, mark, time_unit, date_order) if timed else [0] * len(lines)
    hash_ids = read_hash_ids(columns["hash ids"], inputs) if "hash ids" in columns else [()] * len(lines)

    kept = sorted((i for i in range(len(lines)) if inputs[i] and outputs[i]), key=times_ns.__getitem__)
    if not kept:
        column = columns["output length" if inputs[0] else "input length"]
        complaint = "leaves this request empty, and no other has both input and output. Give a trace with some."
        raise column.problem(lines[0], column.cells[0], complaint)
    start_ns = times_ns[kept[0]]
    rows = tuple(Row(lines[i], (times_ns[i] - start_ns) / 10**9, inputs[i], outputs[i], hash_ids[i]) for i in kept)
    empty_lines = [line for i, line in enumerate(lines) if not (inputs[i] and outputs[i])]
    notes = [_describe(table, rows)]
    if timed and not time_is_named and _may_be_durations(table, times_ns):
        notes.append(
            f"The times in {_name(table, 'time')} are not in order. If they are durations, name the arrivals with "
            f"--time-column, or give --time-column {NO_TIMES}."
        )
    return Trace(rows, timed, tuple(sorted([*empty_lines, *table.uncounted_lines])), tuple(notes))


def _describe(table: Table, rows: Sequence[Row]) -> str:
    uses: dict[Meaning, str] = {
        "time": "arrivals",
        "input length": "prompt lengths",
        "output length": "answer lengths",
        "hash ids": "shared prefixes",
    }
    columns = ", ".join(f"{use} from {_name(table, each)}" for each, use in uses.items() if each in table.columns)
    requests = f"{len(rows):,} request{'s' * (len(rows) > 1)}"
    if "time" not in table.columns:
        return f"The trace has {requests} and no arrival times, with {columns}."
    return f"The trace has {requests} over {number(rows[-1].at_s)} s, with {columns}."


def _name(table: Table, meaning: Meaning) -> str:
    return repr(table.columns[meaning].name.strip()[:40])


def _may_be_durations(table: Table, times_ns: Sequence[int]) -> bool:
    column = table.columns["time"]
    in_order = all(earlier <= later for earlier, later in pairwise(times_ns))
    return is_vague(column.name) and not is_moment(column.cells[0]) and not in_order
