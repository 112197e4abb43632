"""The file of figures: a JSON line for each measurement, so that runs add up and files can be joined with `cat`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import json_lines


@dataclass(frozen=True)
class Record:
    """One measurement: its figures, or why there are none."""

    card: str
    shape: str
    part: str
    name: str
    figures: dict[str, Any] = field(default_factory=dict)
    setting: str = ""
    error: str = ""


def read_latest(file: Path) -> list[Record]:
    """The last record of each measurement. Raises `ValueError` for a line that is no record."""
    latest = {}
    for record in json_lines.read(file, Record):
        latest[record.card, record.shape, record.part, record.name] = record
    return list(latest.values())
