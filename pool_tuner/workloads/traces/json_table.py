"""Takes the cells from JSON Lines or from a JSON array."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from pool_tuner.workloads.traces.arrivals import locate_time
from pool_tuner.workloads.traces.columns import (
    LENGTHS,
    Column,
    Meaning,
    Named,
    Table,
    is_uncounted,
    locate,
    meaning_of,
    positions_of,
    squeeze,
)
from pool_tuner.workloads.traces.problem import Problem

# Title lines may come first. One with a brace or a key in it is a damaged request, and one that ends in a
# number after a delimiter is a row of CSV.
_START = re.compile(r"(?:(?![^\n]*(?:[{}]|\":|[,;\t] ?\d+\n))[^\n\[]*\n){0,100}+\s*+(?=\{|\[\s*[{\]])")
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\n]*)*+")
_DEEPEST = 4  # levels of objects within a request

Pairs = tuple[tuple[str, Any], ...]


def json_start(text: str) -> int | None:
    """Where the JSON starts, if this text is JSON."""
    match = _START.match(text)
    return match.end() if match else None


def read_json(text: str, start: int, named: Named) -> Table:
    layouts: dict[tuple[str, ...], dict[Meaning, int]] = {}
    names: dict[Meaning, str] = {}
    lines: list[int] = []
    uncounted: list[tuple[int, tuple[str, ...]]] = []  # line and keys
    cells: dict[Meaning, list[str]] = {"time": [], "input length": [], "output length": [], "hash ids": []}
    has_lengths = cache(lambda keys: all(positions_of(meaning, keys, named) for meaning in LENGTHS))
    lengths_in = cache(lambda keys: locate(line, keys, named))
    for line, pairs in _objects(text, start):
        flat = list(_flatten(pairs))
        keys = tuple(key for key, _ in flat)
        if not has_lengths(keys) or is_uncounted(*(_cell(flat[lengths_in(keys)[each]][1]) for each in LENGTHS)):
            uncounted.append((line, keys))
            continue
        if keys not in layouts:
            found = layouts[keys] = dict(lengths_in(keys))
            time_at = locate_time(line, keys, line, [_cell(value) for _, value in flat], named)
            time_key = ""
            if time_at is not None:
                found["time"] = time_at
                time_key = keys[time_at]
            if lines and squeeze(time_key) != squeeze(names.get("time", "")):  # another key may be another unit
                complaint = f"does not give its time as line {lines[0]} does. Use one key for it in every request."
                raise Problem(line, ", ".join(keys), complaint)
            names = {meaning: keys[position] for meaning, position in found.items()} | names
        positions = layouts[keys]
        lines.append(line)
        for meaning, column in cells.items():
            column.append(_cell(flat[positions[meaning]][1]) if meaning in positions else "")
    if not lines and uncounted:
        line, keys = max(uncounted, key=lambda each: len(each[1]))
        locate(line, keys, named)  # which says what name it lacks
        raise Problem(line, ", ".join(keys), "has no token counts, nor has any other. Give a trace with some.")
    if not lines:
        raise Problem(text.count("\n", 0, start) + 1, text[start:], "holds no requests. Add an object for each.")
    columns = {meaning: Column(name, lines, cells[meaning]) for meaning, name in names.items()}
    return Table(columns, comma_separated=True, uncounted_lines=[line for line, _ in uncounted])


def _flatten(pairs: Pairs, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A nested value comes under its keys joined by dots, such as usage.prompt_tokens."""
    for key, value in pairs:
        if isinstance(value, tuple) and depth < _DEEPEST and not meaning_of(key):
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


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
