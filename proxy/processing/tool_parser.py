"""How models write tool calls, and a parser that finds them in an answer as it streams.

    Hermes, Qwen    <tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>    anywhere, any number
    Llama 3         {"name": "f", "parameters": {"x": 1}}                              the whole answer; `;` between
    Mistral         see mistral_tool_parser.py

The parser takes one character at a time, so what it finds does not depend on where tokens end. It never goes back over
what it holds, so a character costs the same however much that is.
"""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from proxy.processing.partial_tag import partial_tag_start

# A call that has its name first, up to the brace that opens its arguments.
_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_CALL_KEYS = {"type", "name", "arguments", "parameters"}


@dataclass(frozen=True)
class ToolFormat:
    """How a family of models writes a tool call. A tag is empty if the format has none."""

    opener: str
    closer: str
    arguments_key: str
    separator: str  # between two calls

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return "\n".join(part for part in (self.opener, call, self.closer) if part)


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA_3 = ToolFormat("", "", "parameters", "; ")
MISTRAL = ToolFormat("[TOOL_CALLS]", "", "arguments", ", ")
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA_3, "mistral": MISTRAL}  # by --tool-call-parser


def detect_tool_format(template_source: str) -> ToolFormat | None:
    """The format that a chat template writes calls in, or None if it is not one that Baton parses."""
    # Mistral's later templates have the same opener, but write a name and then [ARGS].
    if MISTRAL.opener in template_source and "[ARGS]" not in template_source:
        return MISTRAL
    if HERMES.opener in template_source:
        holds_xml = "<function=" in template_source or "<arg_key>" in template_source
        return None if holds_xml else HERMES
    return LLAMA_3 if "ipython" in template_source else None


@dataclass
class ToolCallDelta:
    """The start of a tool call, or more of its arguments."""

    index: int  # of the call in its answer
    name: str | None  # only on a call's first delta
    arguments: str = ""


@dataclass
class ParsedText:
    """What a stretch of an answer turned out to be."""

    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ToolParser:
    """Splits one answer's text into content and tool calls.

    A call whose name comes first has its arguments streamed. Any other is given once it is whole. What turns out to be
    no call is content.

    It is a state machine, whose state is the method that reads the next character:

        _in_text -> _in_call -> _in_arguments -> _in_call -> _after_call -> _in_text
    """

    def __init__(self, tool_format: ToolFormat, tool_names: Container[str]) -> None:
        self.num_calls = 0
        self._format = tool_format
        self._tool_names = tool_names
        self._state: Callable[[str], None] = self._in_text
        self._has_content = False

        # What has been found since the last `push`.
        self._new_content: list[str] = []
        self._new_deltas: list[ToolCallDelta] = []
        self._new_arguments: list[str] = []

        # What is not yet known to be content: these characters, and then the start of an opener or a closer.
        self._held: list[str] = []
        self._partial_tag = ""

        # The call that is being read.
        self._braces = _BraceCounter()
        self._object_start = 0  # in `_held`
        self._head_was_tried = False
        self._call_was_emitted = False

    @property
    def complete(self) -> bool:
        """There are calls, and none was cut short."""
        return self.num_calls > 0 and self._state != self._in_arguments

    def push(self, text: str) -> ParsedText:
        """Take more of the answer, and return the content and the calls that are now certain."""
        for char in text:
            self._state(char)
        self._flush_arguments()
        parsed = ParsedText("".join(self._new_content), self._new_deltas)
        self._new_content = []
        self._new_deltas = []
        return parsed

    def finish(self) -> str:
        """Return the content that was held back for a call that never came."""
        held = "".join(self._held) + self._partial_tag
        belongs_to_call = self._call_was_emitted and self._state != self._in_text
        is_space_after_calls = self.num_calls > 0 and held.isspace()
        return "" if belongs_to_call or is_space_after_calls else held

    def _in_text(self, char: str) -> None:
        opener = self._format.opener
        if not opener:
            self._in_text_without_opener(char)
            return
        text = self._partial_tag + char
        if text == opener:
            self._held += opener
            self._partial_tag = ""
            self._start_call()
            return
        tag_start = partial_tag_start(text, opener)
        self._partial_tag = text[tag_start:]
        for content_char in text[:tag_start]:
            self._add_content(content_char)

    def _in_text_without_opener(self, char: str) -> None:
        """In a format with no opener, calls can only come before any content."""
        if self._has_content:
            self._add_content(char)
        elif char == "{":
            self._start_call()
            self._state(char)
        elif not (self.num_calls and char in ";,"):  # that is a separator between calls
            self._add_content(char)

    def _in_call(self, char: str) -> None:
        """Read the call's JSON object, outside any arguments that are streamed."""
        depth_before = self._braces.depth
        if depth_before == 0 and char != "{" and not char.isspace():
            self._abandon_call()
            self._state(char)
            return
        self._held.append(char)
        self._braces.step(char)
        depth_change = (depth_before, self._braces.depth)
        if depth_change == (0, 1):
            self._object_start = len(self._held) - 1
        elif depth_change == (1, 2) and not self._head_was_tried:
            self._try_streaming_arguments()
        elif depth_change == (1, 0):
            self._end_object()
        elif self._call_was_emitted and self._held_ends_with_closer():  # the model left out the last brace
            self._end_call(self._in_text)

    def _in_arguments(self, char: str) -> None:
        self._new_arguments.append(char)
        self._braces.step(char)
        if self._braces.depth == 1:
            self._flush_arguments()
            self._state = self._in_call

    def _after_call(self, char: str) -> None:
        """Read the closer."""
        if char.isspace() and not self._partial_tag:
            self._held.append(char)
            return
        self._partial_tag += char
        if self._partial_tag == self._format.closer:
            self._end_call(self._in_text)
        elif not self._format.closer.startswith(self._partial_tag):  # the model left out the closer
            unread = [*self._held, *self._partial_tag]
            self._end_call(self._in_text)
            for unread_char in unread:
                self._state(unread_char)

    def _start_call(self) -> None:
        self._state = self._in_call
        self._braces = _BraceCounter()
        self._head_was_tried = False
        self._call_was_emitted = False

    def _try_streaming_arguments(self) -> None:
        self._head_was_tried = True
        head = _CALL_HEAD.fullmatch(self._held_object())
        if head and self._can_be_call(head[1]):
            self._emit_call(head[1], "{")
            self._state = self._in_arguments

    def _end_object(self) -> None:
        if not self._call_was_emitted:
            call = _parse_whole_call(self._held_object())
            if call is None or not self._can_be_call(call[0]):
                self._abandon_call()
                return
            self._emit_call(*call)
        self._end_call(self._after_call if self._format.closer else self._in_text)

    def _end_call(self, next_state: Callable[[str], None]) -> None:
        self._held.clear()
        self._partial_tag = ""
        self._state = next_state

    def _abandon_call(self) -> None:
        self._release_held()
        self._state = self._in_text

    def _can_be_call(self, name: str) -> bool:
        """In a format with no opener, only its name tells a call from an answer in JSON."""
        return bool(self._format.opener) or name in self._tool_names

    def _emit_call(self, name: str, arguments: str) -> None:
        self._new_deltas.append(ToolCallDelta(self.num_calls, name, arguments))
        self.num_calls += 1
        self._call_was_emitted = True

    def _flush_arguments(self) -> None:
        if not self._new_arguments:
            return
        if not self._new_deltas:
            self._new_deltas.append(ToolCallDelta(self.num_calls - 1, None))
        self._new_deltas[-1].arguments += "".join(self._new_arguments)
        self._new_arguments.clear()

    def _add_content(self, char: str) -> None:
        """Whitespace is held, because that before a call belongs to the call."""
        self._held.append(char)
        if not char.isspace():
            self._release_held()

    def _release_held(self) -> None:
        self._new_content += self._held
        self._held.clear()
        self._has_content = True

    def _held_object(self) -> str:
        return "".join(self._held[self._object_start :])

    def _held_ends_with_closer(self) -> bool:
        closer = self._format.closer
        return bool(closer) and "".join(self._held[-len(closer) :]) == closer


class _BraceCounter:
    """Follows the depth of JSON objects, past strings and their escapes."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._after_backslash = False

    def step(self, char: str) -> None:
        if self._after_backslash:
            self._after_backslash = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._after_backslash = char == "\\"
        elif char == "{":
            self.depth += 1
        elif char == "}":
            self.depth -= 1


def _parse_whole_call(text: str) -> tuple[str, str] | None:
    """The name and the arguments' JSON, if `text` is an object that has a call and nothing else."""
    try:
        call = json.loads(text)
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (call.keys() <= _CALL_KEYS and isinstance(name, str) and isinstance(arguments, dict)):
            return None
        arguments_json = json.dumps(arguments, ensure_ascii=False)
        (name + arguments_json).encode()  # this raises if an escape has made a lone surrogate
    except (ValueError, RecursionError):
        return None
    return name, arguments_json
