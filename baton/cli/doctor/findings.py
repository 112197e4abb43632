"""The result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report, and what to do about it."""

    subject: str
    grade: Literal["ok", "note", "FAIL"]  # a note is about something that Baton can do without
    text: str
    fix: str = ""


def failure(subject: str, error: Exception) -> Finding:
    """Baton's own errors already say how to fix them."""
    return Finding(subject, "FAIL", str(error))
