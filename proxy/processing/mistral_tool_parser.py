"""Parses Mistral's tool calls, which are a tag and then one JSON list.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
"""

from collections.abc import Container

from proxy.processing.partial_tag import partial_tag_start
from proxy.processing.tool_parser import LLAMA_3, MISTRAL, ParsedText, ToolParser


class MistralToolParser:
    """Finds the list in an answer as it streams. Its items are calls with no tags, which `ToolParser` reads."""

    def __init__(self, tool_names: Container[str]) -> None:
        self._item_parser = ToolParser(LLAMA_3, tool_names)
        self._held = ""  # the tag and the list's start, which are content after all if no call follows
        self._after_tag = False
        self._list_opened = False
        self._list_closed = False

    @property
    def complete(self) -> bool:
        """There are calls, and none was cut short."""
        return self._item_parser.complete

    def push(self, text: str) -> ParsedText:
        """Take more of the answer, and return the content and the calls that are now certain."""
        content = ""
        if not self._after_tag:
            content, text = self._read_up_to_tag(text)
        if self._after_tag and not self._list_opened:
            text = self._read_opening_bracket(text)
        parsed = self._item_parser.push(text)
        return ParsedText(content + self._as_content(parsed.content), parsed.calls)

    def finish(self) -> str:
        """Return the content that was held back for a call that never came."""
        rest = self._as_content(self._item_parser.finish())
        return rest if self._item_parser.num_calls else self._held + rest

    def _read_up_to_tag(self, text: str) -> tuple[str, str]:
        """Return the content before the tag, and the text after it."""
        content, tag, rest = (self._held + text).partition(MISTRAL.opener)
        if tag:
            self._held = tag
            self._after_tag = True
            return content, rest
        safe_chars = partial_tag_start(content, MISTRAL.opener)
        self._held = content[safe_chars:]
        return content[:safe_chars], ""

    def _read_opening_bracket(self, text: str) -> str:
        """Return the text after the bracket."""
        self._list_opened = bool(text.strip())
        rest = text.lstrip().removeprefix("[")
        self._held += text[: len(text) - len(rest)]
        return rest

    def _as_content(self, text: str) -> str:
        """`text` is what the items' parser found to be no call. The list's own brackets are content if it has none."""
        if not text:
            return ""
        if not self._item_parser.num_calls:
            text = self._held + text
            self._held = ""
        elif not self._list_closed:
            self._list_closed = True
            text = text.lstrip().removeprefix("]")
        return text
