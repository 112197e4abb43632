"""A trace once it has been read, and the options for reading one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

HASH_BLOCK_TOKENS = 512

TimeUnit = Literal["auto", "s", "ms", "us", "ns", "days"]
DateOrder = Literal["auto", "dmy", "mdy"]
ColumnRole = Literal["time", "input length", "output length", "hash ids"]
ChosenColumns = Mapping[ColumnRole, str]  # the columns that the user has named with flags


@dataclass(frozen=True)
class Row:
    """One request of a trace."""

    line: int  # in the file, from 1
    at_s: float  # since the earliest row; 0.0 for all when the trace has no times
    input_len: int  # >= 1
    output_len: int  # >= 1
    hash_ids: tuple[int, ...] = ()  # one id for each 512-token block; equal ids share KV


@dataclass(frozen=True)
class Trace:
    """The requests of a trace file."""

    rows: tuple[Row, ...]  # stably sorted by time; never empty
    timed: bool  # False if the file has no time column
    empty_lines: tuple[int, ...]  # failed requests, whose length is 0 or missing; not among `rows`
    notes: tuple[str, ...] = field(default=(), compare=False)  # how it was read, for the user to check
