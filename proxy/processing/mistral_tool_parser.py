"""Mistral's tool calls, which are a marker and then one JSON list.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
"""

import json
from collections.abc import Container, Sequence
from typing import Any

from proxy.processing.partial_tag import partial_tag_start
from proxy.processing.tool_parser import LLAMA_3, MISTRAL, ParsedText, ToolParser


def writes_call_lists(template_source: str) -> bool:
    """Mistral's later templates have the same marker, but write a name and then [ARGS]."""
    return MISTRAL.opener in template_source and "[ARGS]" not in template_source


def write_call_list(functions: Sequence[dict[str, Any]]) -> str:
    return MISTRAL.opener + json.dumps(functions, ensure_ascii=False)


class MistralToolParser:
    """Finds the list in an answer as it streams. Its items are bare calls, which `ToolParser` reads."""

    def __init__(self, names: Container[str]) -> None:
        self._items = ToolParser(LLAMA_3, names)
        self._held = ""  # the start of the list, which is content after all if no call follows
        self._after_marker = False
        self._in_list = False
        self._closed = False

    @property
    def complete(self) -> bool:
        return self._items.complete

    def push(self, text: str) -> ParsedText:
        content = ""
        if not self._after_marker:
            content, text = self._read_up_to_marker(text)
        if self._after_marker and not self._in_list:
            text = self._read_bracket(text)
        found = self._items.push(text)
        return ParsedText(content + self._as_content(found.content), found.calls)

    def finish(self) -> str:
        """Content that was held back in vain."""
        rest = self._as_content(self._items.finish())
        return rest if self._items.calls else self._held + rest

    def _read_up_to_marker(self, text: str) -> tuple[str, str]:
        """The content before the marker, and the text after it."""
        content, marker, rest = (self._held + text).partition(MISTRAL.opener)
        if marker:
            self._held = marker
            self._after_marker = True
            return content, rest
        certain = partial_tag_start(content, MISTRAL.opener)
        self._held = content[certain:]
        return content[:certain], ""

    def _read_bracket(self, text: str) -> str:
        """The text after the list's opening bracket."""
        self._in_list = bool(text.strip())
        rest = text.lstrip().removeprefix("[")
        self._held += text[: len(text) - len(rest)]
        return rest

    def _as_content(self, text: str) -> str:
        """`text` is what the items' reader found to be no call."""
        if not text:
            return ""
        if not self._items.calls:
            text = self._held + text
            self._held = ""
        elif not self._closed:
            self._closed = True
            text = text.lstrip().removeprefix("]")
        return text
