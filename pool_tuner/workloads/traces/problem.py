"""What the parts of the reader raise. `read_trace` adds the file's name."""


class Problem(Exception):
    """`complaint` continues a sentence whose subject is the value, and ends with the fix."""

    def __init__(self, line: int, value: str, complaint: str) -> None:
        shown = repr(value[:60]) + ("..." if len(value) > 60 else "")
        super().__init__(f"line {line}: {shown} {complaint}")
        self.line = line
