"""The file of figures: a JSON line for each measurement, so that runs add up and files can be joined with `cat`."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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


def append(file: Path, record: Record) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(dataclasses.asdict(record)) + "\n")


def read_latest(file: Path) -> list[Record]:
    """The last record of each measurement. Raises `ValueError` for a line that is no record."""
    latest = {}
    for number, line in enumerate(file.read_text().splitlines(), 1):
        try:
            record = Record(**json.loads(line))
        except (ValueError, TypeError):
            raise ValueError(f"Line {number} of {file} is no record of the race. Remove it.") from None
        latest[record.card, record.shape, record.part, record.name] = record
    return list(latest.values())
