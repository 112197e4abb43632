"""Reads the server-sent events of an OpenAI-compatible stream, in which each event is one `data:` line."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

_MAX_LINE_BYTES = 64 << 20  # vLLM's first event repeats the prompt's token ids


class LineTooLong(Exception):
    """A line of the stream does not end."""


class EventParser:
    """Takes a response's bytes as they come, from any HTTP client, and gives the data of each complete event.

    It splits bytes and not text, in which a line would also end at a U+2028 inside an answer.
    """

    def __init__(self) -> None:
        self._unfinished_line = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of the events that this chunk completes, without the closing `[DONE]`."""
        lines = (self._unfinished_line + chunk).split(b"\n")
        self._unfinished_line = lines.pop()
        if len(self._unfinished_line) > _MAX_LINE_BYTES:
            raise LineTooLong("a line of the stream has no end")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                data = line[5:].strip()
                if data and data != b"[DONE]":
                    events.append(data)
        return events


def json_events(chunks: Iterable[bytes]) -> Iterator[Any]:
    """Each event of a blocking response, such as httpx's `iter_bytes()`, parsed as JSON."""
    parser = EventParser()
    for chunk in chunks:
        for data in parser.feed(chunk):
            yield orjson.loads(data)
