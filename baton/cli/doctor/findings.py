"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    grade: Literal["ok", "note", "FAIL"]  # a note is of something that Baton can do without
    text: str
    mend: str = ""


def failure(subject: str, error: Exception) -> Finding:
    """Baton's own errors name their mend."""
    return Finding(subject, "FAIL", str(error))
