"""How models write tool calls, and a reader that finds them in an answer as it streams.

    Hermes, Qwen    <tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>    anywhere, any number
    Llama 3         {"name": "f", "parameters": {"x": 1}}                              the whole answer; `;` between

The reader takes one character at a time, so what it finds does not depend on where tokens end. It never goes back over
what it holds, so a character costs the same however much that is.
"""

import contextlib
import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from proxy.processing.partial_tag import partial_tag_start

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str
    arguments_key: str
    separator: str

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return "\n".join(filter(None, [self.opener, call, self.closer]))


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA_3 = ToolFormat("", "", "parameters", "; ")
MISTRAL = ToolFormat("[TOOL_CALLS]", "", "arguments", ", ")  # a JSON list follows the opener: see call_lists.py
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA_3, "mistral": MISTRAL}


def format_of(template: str) -> ToolFormat | None:
    if HERMES.opener in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # those two hold XML, not JSON
    return LLAMA_3 if "ipython" in template else None


@dataclass
class ToolCallDelta:
    index: int
    name: str | None  # on a call's first part
    arguments: str = ""


@dataclass
class ParsedText:
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _Braces:
    """Follows the depth of JSON objects, past strings and their escapes."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._escaped = 0, False, False

    def step(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self.in_string:
            self._escaped, self.in_string = char == "\\", char != '"'
        else:
            self.in_string = char == '"'
            self.depth += (char == "{") - (char == "}")


class ToolParser:
    """A call whose name comes first has its arguments streamed. What turns out to be no call is content."""

    def __init__(self, form: ToolFormat, names: Container[str]) -> None:
        self.calls = 0
        self._form = form
        self._names = names
        self._read: Callable[[str], None] = self._text
        self._spoke = False
        # Found since the last `push`.
        self._content: list[str] = []
        self._parts: list[ToolCallDelta] = []
        self._fresh_arguments: list[str] = []
        # Not yet known to be content: these characters, and then the start of an opener or a closer.
        self._held: list[str] = []
        self._marker = ""
        # Of the call that is being read.
        self._braces = _Braces()
        self._object_at = 0
        self._head_tried = False
        self._announced = False

    @property
    def complete(self) -> bool:
        """There are calls, and none was cut short."""
        return self.calls > 0 and self._read != self._arguments

    def push(self, text: str) -> ParsedText:
        for char in text:
            self._read(char)
        self._flush_arguments()
        found = ParsedText("".join(self._content), self._parts)
        self._content = []
        self._parts = []
        return found

    def finish(self) -> str:
        """Content that was held back in vain."""
        held = "".join(self._held) + self._marker
        in_call = self._announced and self._read != self._text
        return "" if in_call or (self.calls and held.isspace()) else held

    def _text(self, char: str) -> None:
        opener = self._form.opener
        if not opener:
            self._bare_text(char)
            return
        text = self._marker + char
        if text == opener:
            self._held += opener
            self._marker = ""
            self._open()
            return
        marker_at = partial_tag_start(text, opener)
        self._marker = text[marker_at:]
        for plain in text[:marker_at]:
            self._plain(plain)

    def _bare_text(self, char: str) -> None:
        """Without an opener, a call can only come before any content."""
        if not self._spoke and char == "{":
            self._open()
            self._read(char)
        elif self._spoke or not (self.calls and char in ";,"):
            self._plain(char)

    def _plain(self, char: str) -> None:
        """Space is held, as that before a call belongs to the call."""
        self._held.append(char)
        if not char.isspace():
            self._say_held()

    def _open(self) -> None:
        self._read = self._object
        self._braces = _Braces()
        self._head_tried = self._announced = False

    def _object(self, char: str) -> None:
        depth = self._braces.depth
        if not depth and char != "{" and not char.isspace():
            self._give_up()
            self._read(char)
            return
        self._held.append(char)
        self._braces.step(char)
        change = (depth, self._braces.depth)
        closer = self._form.closer
        if change == (0, 1):
            self._object_at = len(self._held) - 1
        elif change == (1, 2) and not self._head_tried:
            self._head_tried = True
            head = _HEAD.fullmatch(self._held_object())
            if head and self._announce(head[1], "{"):
                self._read = self._arguments
        elif change == (1, 0):
            if self._announced or self._announce_whole(self._held_object()):
                self._end_call(self._closing if closer else self._text)
            else:
                self._give_up()
        elif self._announced and closer and "".join(self._held[-len(closer) :]) == closer:  # a brace is missing
            self._end_call(self._text)

    def _held_object(self) -> str:
        return "".join(self._held[self._object_at :])

    def _arguments(self, char: str) -> None:
        self._fresh_arguments.append(char)
        self._braces.step(char)
        if self._braces.depth == 1:
            self._flush_arguments()
            self._read = self._object

    def _flush_arguments(self) -> None:
        if not self._fresh_arguments:
            return
        if not self._parts:
            self._parts.append(ToolCallDelta(self.calls - 1, None))
        self._parts[-1].arguments += "".join(self._fresh_arguments)
        self._fresh_arguments.clear()

    def _closing(self, char: str) -> None:
        if char.isspace() and not self._marker:
            self._held.append(char)
            return
        self._marker += char
        if self._marker == self._form.closer:
            self._end_call(self._text)
        elif not self._form.closer.startswith(self._marker):  # the closer is missing
            again = [*self._held, *self._marker]
            self._end_call(self._text)
            for earlier in again:
                self._read(earlier)

    def _end_call(self, then: Callable[[str], None]) -> None:
        self._held.clear()
        self._marker = ""
        self._read = then

    def _announce_whole(self, text: str) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            has_only_a_call = call.keys() <= {"type", "name", "arguments", "parameters"}
            if has_only_a_call and isinstance(call.get("name"), str) and isinstance(arguments, dict):
                written = json.dumps(arguments, ensure_ascii=False)
                (written + call["name"]).encode()  # an escape may have made a lone surrogate
                return self._announce(call["name"], written)
        return False

    def _announce(self, name: str, arguments: str) -> bool:
        """Without an opener, only its name tells a call from an answer in JSON."""
        if self._form.opener or name in self._names:
            self._parts.append(ToolCallDelta(self.calls, name, arguments))
            self.calls += 1
            self._announced = True
        return self._announced

    def _give_up(self) -> None:
        self._say_held()
        self._read = self._text

    def _say_held(self) -> None:
        self._content += self._held
        self._held.clear()
        self._spoke = True
