"""The error that the parts of the trace reader raise. `read_trace` adds the file's name."""

_SHOWN_CHARS = 60


class TraceError(Exception):
    """A value that is wrong or ambiguous.

    `complaint` continues a sentence whose subject is the value, and ends with the fix.
    """

    def __init__(self, line: int, value: str, complaint: str) -> None:
        ellipsis = "..." if len(value) > _SHOWN_CHARS else ""
        super().__init__(f"line {line}: {value[:_SHOWN_CHARS]!r}{ellipsis} {complaint}")
        self.line = line
