"""Reads a trace file: bytes to text, text to a table of cells, and cells to requests."""

import gzip
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import webencodings

from pool_tuner.report.terminal import count_of, number
from pool_tuner.workloads.traces.cells import find_decimal_mark, read_hash_ids, read_lengths
from pool_tuner.workloads.traces.columns import Column, Table
from pool_tuner.workloads.traces.csv_table import read_csv
from pool_tuner.workloads.traces.errors import TraceError
from pool_tuner.workloads.traces.json_table import find_json_start, read_json
from pool_tuner.workloads.traces.time_column import NO_TIMES, is_timestamp, may_name_a_duration
from pool_tuner.workloads.traces.times import read_times_ns
from pool_tuner.workloads.traces.trace import ChosenColumns, ColumnRole, DateOrder, Row, TimeUnit, Trace
from serving_core.errors import SetupError

_GZIP_MAGIC = b"\x1f\x8b"
_USES: dict[ColumnRole, str] = {
    "time": "arrivals",
    "input length": "prompt lengths",
    "output length": "answer lengths",
    "hash ids": "shared prefixes",
}


def read_trace(
    path: Path, *, time_unit: TimeUnit = "auto", date_order: DateOrder = "auto", chosen: ChosenColumns | None = None
) -> Trace:
    """Read the file once, so it may be a pipe. Anything wrong or ambiguous in it raises `SetupError`."""
    chosen = chosen or {}
    try:
        table = _read_table(_read_text(path), chosen)
        return _read_requests(table, time_unit, date_order, chosen)
    except TraceError as error:
        raise SetupError(f"{path}, {error}") from None
    except MemoryError:
        raise SetupError(f"{path}: too large for this machine's memory. Give a part of it.") from None


def _read_text(path: Path) -> str:
    """The file's text, with a bare line feed for every kind of line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: cannot be read ({error.strerror}). Give the path of a trace file.") from None
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"{path}: the gzip data is damaged ({error}). Fetch or compress it again.") from None
    # An undecodable byte is harmless in a title or an extra column, and fails as a value anywhere else.
    text, _ = webencodings.decode(data, "utf-8", errors="replace")
    if not text.strip():
        raise TraceError(1, text, "is all that the file holds. Give a trace with at least one request.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_table(text: str, chosen: ChosenColumns) -> Table:
    json_start = find_json_start(text)
    if json_start is None:
        return read_csv(text, chosen)
    return read_json(text, json_start, chosen)


def _read_requests(table: Table, time_unit: TimeUnit, date_order: DateOrder, chosen: ChosenColumns) -> Trace:
    columns = table.columns
    lines = columns["input length"].lines
    timed = "time" in columns

    decimal_mark = find_decimal_mark(table)
    input_lens = read_lengths(columns["input length"], decimal_mark)
    output_lens = read_lengths(columns["output length"], decimal_mark)
    times_ns = [0] * len(lines)
    if timed:
        times_ns = read_times_ns(table, decimal_mark, time_unit, date_order)
    hash_ids: list[tuple[int, ...]] = [()] * len(lines)
    if "hash ids" in columns:
        hash_ids = read_hash_ids(columns["hash ids"], input_lens)

    kept = []
    empty_lines = list(table.failed_lines)
    for index, line in enumerate(lines):
        if input_lens[index] and output_lens[index]:
            kept.append(index)
        else:
            empty_lines.append(line)
    if not kept:
        column = columns["output length" if input_lens[0] else "input length"]
        raise column.error(
            0, "leaves this request empty, and no other has both input and output. Give a trace with some."
        )
    kept.sort(key=times_ns.__getitem__)
    start_ns = times_ns[kept[0]]
    rows = tuple(
        Row(lines[i], (times_ns[i] - start_ns) / 10**9, input_lens[i], output_lens[i], hash_ids[i]) for i in kept
    )

    notes = [_describe(table, rows)]
    if timed and "time" not in chosen and _may_be_durations(columns["time"], times_ns):
        notes.append(
            f"The times in {columns['time'].quoted_name} are not in order. If they are durations, "
            f"name the arrivals with --time-column, or give --time-column {NO_TIMES}."
        )
    return Trace(rows, timed, tuple(sorted(empty_lines)), tuple(notes))


def _describe(table: Table, rows: Sequence[Row]) -> str:
    columns = table.columns
    sources = ", ".join(f"{use} from {columns[role].quoted_name}" for role, use in _USES.items() if role in columns)
    requests = count_of(len(rows), "request")
    if "time" not in columns:
        return f"The trace has {requests} and no arrival times, with {sources}."
    return f"The trace has {requests} over {number(rows[-1].at_s)} s, with {sources}."


def _may_be_durations(column: Column, times_ns: Sequence[int]) -> bool:
    in_order = all(earlier <= later for earlier, later in pairwise(times_ns))
    return may_name_a_duration(column.name) and not is_timestamp(column.cells[0]) and not in_order
