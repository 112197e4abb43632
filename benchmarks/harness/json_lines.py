"""A file with one dataclass a line, as JSON. Runs add to it, and files can be joined with `cat`."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

import webencodings

R = TypeVar("R")


def append(file: Path, record: Any) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(dataclasses.asdict(record)) + "\n")


def read(file: Path, record_type: type[R]) -> list[R]:
    """Raises `ValueError` for a line that is no such record."""
    records = []
    text, _ = webencodings.decode(file.read_bytes(), "utf-8", errors="strict")
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            records.append(record_type(**json.loads(line)))
        except (ValueError, TypeError):
            message = f"Line {number} of {file} is no record of the race. Remove it."
            raise ValueError(message) from None
    return records
