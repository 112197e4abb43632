"""Takes the cells from JSON Lines or from a JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pool_tuner.traces.columns import Column, Meaning, Table, locate, refuse_unnamed_times, squeeze
from pool_tuner.traces.problem import Problem

# Title lines may come first. One with a brace or a key in it is a damaged request, and one that ends in a
# number after a delimiter is a row of CSV.
_START = re.compile(r"(?:(?![^\n]*(?:[{}]|\":|[,;\t] ?\d+\n))[^\n\[]*\n){0,100}+\s*+(?=\{|\[\s*[{\]])")
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\n]*)*+")

Pairs = tuple[tuple[str, Any], ...]


def json_start(text: str) -> int | None:
    """Where the JSON starts, if this text is JSON."""
    match = _START.match(text)
    return match.end() if match else None


def read_json(text: str, start: int) -> Table:
    layouts: dict[tuple[str, ...], dict[Meaning, int]] = {}
    names: dict[Meaning, str] = {}
    lines: list[int] = []
    cells: dict[Meaning, list[str]] = {"time": [], "input length": [], "output length": [], "hash ids": []}
    first_time_key = ""
    for line, pairs in _objects(text, start):
        keys = tuple(key for key, _ in pairs)
        if keys not in layouts:
            layouts[keys] = found = locate(line, keys)
            names = {meaning: keys[position] for meaning, position in found.items()} | names
            time_key = keys[found["time"]] if "time" in found else ""
            if not lines:
                first_time_key = time_key
            if squeeze(time_key) != squeeze(first_time_key):  # another key may be another unit
                complaint = f"does not give its time as line {lines[0]} does. Use one key for it in every request."
                raise Problem(line, ", ".join(keys), complaint)
            if not time_key:
                refuse_unnamed_times(line, keys, [value for _, value in pairs if isinstance(value, str)])
        positions = layouts[keys]
        lines.append(line)
        for meaning, column in cells.items():
            column.append(_cell(pairs[positions[meaning]][1]) if meaning in positions else "")
    if not lines:
        raise Problem(text.count("\n", 0, start) + 1, text[start:], "holds no requests. Add an object for each.")
    columns = {meaning: Column(name, lines, cells[meaning]) for meaning, name in names.items()}
    return Table(columns, comma_separated=True)


def _objects(text: str, at: int) -> Iterator[tuple[int, Pairs]]:
    """Each object with the line on which it starts, which decoding a whole array would not tell."""
    # Numbers stay text, so that one set of rules serves CSV and JSON. Pairs keep a key that occurs twice.
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)
    line, counted = 1, 0
    open_array_line = None
    while True:
        between = _BETWEEN.match(text, at)
        at = between.end() if between else at
        if at == len(text):
            break
        line += text.count("\n", counted, at)
        counted = at
        if text[at] == ("]" if open_array_line else "["):
            open_array_line = None if open_array_line else line
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise Problem(line, _line_at(text, at), f"is not valid JSON ({cause}). Mend or remove it.") from None
        if not isinstance(value, tuple):
            raise Problem(line, _line_at(text, at), "is not a JSON object. Give one object a request.")
        yield line, value
        at = end
    if open_array_line:
        raise Problem(open_array_line, "[", "is never closed, so the file seems cut short. Fetch it again, or add ].")


def _line_at(text: str, at: int) -> str:
    return text[at : at + 200].partition("\n")[0]


def _cell(value: object) -> str:
    """The value as CSV would hold it. What is nested is only hinted at, as no column may hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "[" + ", ".join(item if isinstance(item, str) else "..." for item in value) + "]"
    return "{...}" if isinstance(value, tuple) else json.dumps(value)
