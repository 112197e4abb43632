"""Takes the cells from JSON: an object a line, an array of objects, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pool_tuner.workloads.traces.columns import (
    LENGTHS,
    Column,
    Table,
    candidates_for,
    find_columns,
    is_failed_request,
    normalize,
    role_of,
)
from pool_tuner.workloads.traces.errors import TraceError
from pool_tuner.workloads.traces.time_column import find_time_column
from pool_tuner.workloads.traces.trace import ChosenColumns, ColumnRole

# Title lines may come first. A line with a brace or a key in it is a damaged request, not a title, and
# one that ends in a delimiter and a number is a row of CSV.
_TITLE = r"(?![^\n]*(?:[{}]|\":|[,;\t] ?\d+\n))[^\n\[]*\n"
_BEFORE_JSON = re.compile(rf"(?:{_TITLE}){{0,100}}+\s*+(?=\{{|\[\s*[{{\]])")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\n]*)*+")
_MAX_NESTING = 4  # levels of objects within a request

# Numbers stay text, so that one set of rules serves CSV and JSON. An object is read as pairs of key and
# value, so that a key that occurs twice is noticed.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)

_Pairs = tuple[tuple[str, Any], ...]
_Keys = tuple[str, ...]


def find_json_start(text: str) -> int | None:
    """Where the JSON starts, or None if this text is not JSON."""
    match = _BEFORE_JSON.match(text)
    return match.end() if match else None


def read_json(text: str, start: int, chosen: ChosenColumns) -> Table:
    builder = _TableBuilder(chosen)
    for line, pairs in _objects(text, start):
        builder.add(line, list(_flatten(pairs)))
    if not builder.lines and not builder.failed:
        line = text.count("\n", 0, start) + 1
        raise TraceError(line, text[start:], "holds no requests. Add an object for each.")
    return builder.build()


class _TableBuilder:
    """Collects the cells of objects, whose keys may differ from one to the next."""

    def __init__(self, chosen: ChosenColumns) -> None:
        self.lines: list[int] = []
        self.failed: list[tuple[int, _Keys]] = []  # the line and keys of each object without token counts
        self._chosen = chosen
        self._names: dict[ColumnRole, str] = {}
        self._cells: dict[ColumnRole, list[str]] = {"time": [], "input length": [], "output length": [], "hash ids": []}
        self._positions: dict[_Keys, dict[ColumnRole, int]] = {}
        self._keys_seen_in_requests: set[_Keys] = set()

    def add(self, line: int, pairs: list[tuple[str, Any]]) -> None:
        keys = tuple(key for key, _ in pairs)
        positions = self._positions_of(line, keys)
        if not positions or is_failed_request(*(_as_cell(pairs[positions[role]][1]) for role in LENGTHS)):
            self.failed.append((line, keys))
            return
        if keys not in self._keys_seen_in_requests:
            self._keys_seen_in_requests.add(keys)
            self._find_time(line, keys, [_as_cell(value) for _, value in pairs])
            for role, at in positions.items():
                self._names.setdefault(role, keys[at])
        self.lines.append(line)
        for role, cells in self._cells.items():
            cells.append(_as_cell(pairs[positions[role]][1]) if role in positions else "")

    def build(self) -> Table:
        if not self.lines:
            line, keys = max(self.failed, key=lambda failed: len(failed[1]))
            find_columns(line, keys, self._chosen)  # raises if a name is missing, which is the better message
            raise TraceError(line, ", ".join(keys), "has no token counts, nor has any other. Give a trace with some.")
        columns = {role: Column(name, self.lines, self._cells[role]) for role, name in self._names.items()}
        return Table(columns, comma_separated=True, failed_lines=[line for line, _ in self.failed])

    def _positions_of(self, line: int, keys: _Keys) -> dict[ColumnRole, int]:
        """Empty for an object that lacks a length, such as an error in place of a reply."""
        if keys not in self._positions:
            has_lengths = all(candidates_for(role, keys, self._chosen) for role in LENGTHS)
            self._positions[keys] = find_columns(line, keys, self._chosen) if has_lengths else {}
        return self._positions[keys]

    def _find_time(self, line: int, keys: _Keys, row: list[str]) -> None:
        """Every request must have its time under the same key, since another key may have another unit."""
        time_key = ""
        time_at = find_time_column(line, keys, line, row, self._chosen)
        if time_at is not None:
            self._positions[keys]["time"] = time_at
            time_key = keys[time_at]
        if self.lines and normalize(time_key) != normalize(self._names.get("time", "")):
            complaint = f"does not give its time as line {self.lines[0]} does. Use one key for it in every request."
            raise TraceError(line, ", ".join(keys), complaint)


def _objects(text: str, at: int) -> Iterator[tuple[int, _Pairs]]:
    """Each object with the line on which it starts, which `json.loads` of a whole array would not tell."""
    line = 1
    counted_to = 0
    open_array_line = None
    while True:
        between = _BETWEEN_OBJECTS.match(text, at)
        at = between.end() if between else at
        if at == len(text):
            break
        line += text.count("\n", counted_to, at)
        counted_to = at
        if text[at] == "[" and not open_array_line:
            open_array_line = line
            at += 1
        elif text[at] == "]" and open_array_line:
            open_array_line = None
            at += 1
        else:
            pairs, at = _decode_object(text, at, line)
            yield line, pairs
    if open_array_line:
        complaint = "is never closed, so the file seems cut short. Fetch it again, or add ]."
        raise TraceError(open_array_line, "[", complaint)


def _decode_object(text: str, at: int, line: int) -> tuple[_Pairs, int]:
    """The object that starts at `at`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        complaint = f"is not valid JSON ({error.msg} at line {error.lineno}). Fix or remove it."
    except RecursionError:
        complaint = "is not valid JSON (too deep). Fix or remove it."
    else:
        if isinstance(value, tuple):
            return value, end
        complaint = "is not a JSON object. Give one object a request."
    raise TraceError(line, text[at : at + 200].partition("\n")[0], complaint)


def _flatten(pairs: _Pairs, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A nested value comes under its keys joined by dots, such as usage.prompt_tokens."""
    for key, value in pairs:
        if isinstance(value, tuple) and depth < _MAX_NESTING and not role_of(key):
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def _as_cell(value: object) -> str:
    """The value as CSV would hold it. No column may hold anything nested, so that is only hinted at."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "[" + ", ".join(item if isinstance(item, str) else "..." for item in value) + "]"
    if isinstance(value, tuple):
        return "{...}"
    return json.dumps(value)
