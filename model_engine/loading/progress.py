"""Progress reports from the slow stages of loading a model."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

HASHING = "Hashing the weights"
READING = "Reading the weights"


@dataclass(frozen=True)
class Progress:
    """How far one stage of a start has got."""

    stage: str
    done_bytes: int
    total_bytes: int

    def as_line(self) -> str:
        """For a parent process, among the lines of standard error."""
        return f"progress: {self.done_bytes} {self.total_bytes} {self.stage}"


def parse_line(line: str) -> Progress | None:
    match = re.fullmatch(r"progress: (\d+) (\d+) (.+)", line)
    return Progress(match[3], int(match[1]), int(match[2])) if match else None


Report = Callable[[Progress], None]


def no_report(progress: Progress) -> None:
    """For a caller that shows no progress."""


class Counter:
    """Adds up a stage's bytes from any thread, and reports once for each percent."""

    def __init__(self, stage: str, report: Report, total_bytes: int = 0) -> None:
        self.total_bytes = total_bytes
        self._stage = stage
        self._report = report
        self._done_bytes = 0
        self._reported_percent: int | None = None
        self._lock = threading.Lock()

    def add(self, size_bytes: int) -> None:
        with self._lock:
            self._done_bytes += size_bytes
            percent = 100 * self._done_bytes // max(1, self.total_bytes)
            if percent != self._reported_percent:
                self._reported_percent = percent
                self._report(Progress(self._stage, self._done_bytes, self.total_bytes))
