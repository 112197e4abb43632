"""Keeps the decoding requests' block tables on the device from step to step.

A table changes once a block, so most of a step's tables are there already. Those that have changed
are appended to a log, which is one copy and needs no kernel. When the log is full, it starts again
with the tables of that step. The stream's order keeps that from overwriting what an earlier step reads.
"""

from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple

_ENTRY_BYTES = 4
_MOST_TABLES = 8192  # so that the host does not remember a long log of short tables


class Placement(NamedTuple):
    """Where a step's tables are. The offsets count entries of the log."""

    starts: list[int]
    new_start: int
    new_tables: bytes  # to be written from `new_start` on

    @property
    def end(self) -> int:
        return self.new_start + len(self.new_tables) // _ENTRY_BYTES


class TableLog:
    """What one batch on the device has of earlier steps. Tables are known by their contents."""

    def __init__(self) -> None:
        self._start_of: dict[bytes, int] = {}
        self._end = 0

    def place(self, tables: Sequence[bytes], capacity: int) -> Placement:
        """The caller must upload the new tables. A step's own always fit in `capacity` entries."""
        placement = self._append_missing(tables)
        if placement.end > capacity or len(self._start_of) > max(_MOST_TABLES, 2 * len(tables)):
            self._start_of.clear()
            self._end = 0
            placement = self._append_missing(tables)
        return placement

    def _append_missing(self, tables: Sequence[bytes]) -> Placement:
        new_start = self._end
        missing = list(filterfalse(self._start_of.__contains__, tables))
        for table in missing:
            self._start_of[table] = self._end
            self._end += len(table) // _ENTRY_BYTES
        return Placement(list(map(self._start_of.__getitem__, tables)), new_start, b"".join(missing))
