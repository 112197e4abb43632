"""From a path to text."""

import gzip
import json
import zlib
from pathlib import Path

from pool_tuner.workloads.traces.problem import Problem
from serving_core.errors import SetupError


def read_text(path: Path) -> str:
    """Every line of the result ends in a bare line feed, or at the end of the text."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: cannot be read ({error.strerror}). Give the path of a trace file.") from None
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"{path}: the gzip data is damaged ({error}). Fetch or compress it again.") from None
    # An undecodable byte is harmless in a title or an extra column, and fails as a value anywhere else.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        raise Problem(1, text, "is all that the file holds. Give a trace with at least one request.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
