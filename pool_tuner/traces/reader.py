"""From a file to its requests: text, then cells, then values."""

from dataclasses import dataclass
from pathlib import Path

from pool_tuner.traces.columns import Table
from pool_tuner.traces.csv_table import read_csv
from pool_tuner.traces.dates import DateOrder
from pool_tuner.traces.hash_ids import read_hash_ids
from pool_tuner.traces.json_table import json_start, read_json
from pool_tuner.traces.numbers import decimal_mark, read_lengths
from pool_tuner.traces.problem import Problem
from pool_tuner.traces.text import read_text
from pool_tuner.traces.times import TimeUnit, read_times_ns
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
    empty_lines: tuple[int, ...]  # rows with 0 input or output tokens, as BurstGPT logs failures; not among `rows`


def read_trace(path: Path, *, time_unit: TimeUnit = "auto", date_order: DateOrder = "auto") -> Trace:
    """Reads the file once, so it may be a pipe. What is wrong or ambiguous in it raises `SetupError`."""
    try:
        return _trace(_table(read_text(path)), time_unit, date_order)
    except Problem as problem:
        raise SetupError(f"{path}, {problem}") from None
    except MemoryError:
        raise SetupError(f"{path}: too large for this machine's memory. Give a part of it.") from None


def _table(text: str) -> Table:
    start = json_start(text)
    return read_csv(text) if start is None else read_json(text, start)


def _trace(table: Table, time_unit: TimeUnit, date_order: DateOrder) -> Trace:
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
    return Trace(rows, timed, tuple(line for i, line in enumerate(lines) if not (inputs[i] and outputs[i])))
