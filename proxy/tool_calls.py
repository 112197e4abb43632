"""How models write tool calls, and a reader that finds them in an answer as it streams.

    Hermes, Qwen    <tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>    anywhere, any number
    Llama 3         {"name": "f", "parameters": {"x": 1}}                              the whole answer; `;` between

The reader takes one character at a time, so what it finds does not depend on where tokens end.
"""

import contextlib
import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from proxy.text_stream import start_of_overlap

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
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA_3}


def format_of(template: str) -> ToolFormat | None:
    if HERMES.opener in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # those two hold XML, not JSON
    return LLAMA_3 if "ipython" in template else None


@dataclass
class CallPart:
    index: int
    name: str | None  # on a call's first part
    arguments: str = ""


@dataclass
class Found:
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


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


class CallReader:
    """A call whose name comes first has its arguments streamed. What turns out to be no call is content."""

    def __init__(self, form: ToolFormat, names: Container[str]) -> None:
        self.calls = 0
        self._form, self._names = form, names
        self._read: Callable[[str], None] = self._text
        self._found, self._held = Found(), ""
        self._spoke = False
        self._braces, self._object_at, self._announced = _Braces(), 0, False

    @property
    def complete(self) -> bool:
        """There are calls, and none was cut short."""
        return self.calls > 0 and self._read != self._arguments

    def push(self, text: str) -> Found:
        for char in text:
            self._read(char)
        found, self._found = self._found, Found()
        return found

    def finish(self) -> str:
        """Content that was held back in vain."""
        in_call = self._announced and self._read != self._text
        return "" if in_call or (self.calls and self._held.isspace()) else self._held

    def _text(self, char: str) -> None:
        opener = self._form.opener
        if not opener and not self._spoke:
            if char == "{":
                self._open()
                self._read(char)
                return
            if self.calls and char in ";,":
                return
        self._held += char
        if opener and self._held.endswith(opener):
            self._open()
            return
        # Space before a call belongs to the call.
        self._say(len(self._held[: start_of_overlap(self._held, opener) if opener else None].rstrip()))

    def _open(self) -> None:
        self._read, self._braces, self._announced = self._object, _Braces(), False

    def _object(self, char: str) -> None:
        braces, depth = self._braces, self._braces.depth
        if not depth and char != "{" and not char.isspace():
            self._give_up()
            self._read(char)
            return
        self._held += char
        braces.step(char)
        if (depth, braces.depth) == (0, 1):
            self._object_at = len(self._held) - 1
        elif (depth, braces.depth) == (1, 2) and not self._announced:
            if (head := _HEAD.fullmatch(self._held, self._object_at)) and self._announce(head[1], "{"):
                self._read = self._arguments
        elif (depth, braces.depth) == (1, 0):
            if self._announced or self._announce_whole(self._held[self._object_at :]):
                self._read, self._held = self._closing if self._form.closer else self._text, ""
            else:
                self._give_up()
        elif self._announced and self._form.closer and self._held.endswith(self._form.closer):  # a brace is missing
            self._read, self._held = self._text, ""

    def _arguments(self, char: str) -> None:
        if not self._found.calls:
            self._found.calls.append(CallPart(self.calls - 1, None))
        self._found.calls[-1].arguments += char
        self._braces.step(char)
        if self._braces.depth == 1:
            self._read = self._object

    def _closing(self, char: str) -> None:
        rest = (self._held + char).lstrip()
        if self._form.closer.startswith(rest) and rest != self._form.closer:
            self._held += char
            return
        again, self._held, self._read = "" if rest == self._form.closer else self._held + char, "", self._text
        for earlier in again:
            self._read(earlier)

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
            self._found.calls.append(CallPart(self.calls, name, arguments))
            self.calls, self._announced = self.calls + 1, True
        return self._announced

    def _give_up(self) -> None:
        self._say(len(self._held))
        self._read = self._text

    def _say(self, length: int) -> None:
        self._found.content += self._held[:length]
        self._held, self._spoke = self._held[length:], self._spoke or length > 0
