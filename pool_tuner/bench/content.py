"""Fills a workload's spans with tokens or words."""

import hashlib
import secrets
from typing import Any

from pool_tuner.workloads.workload import PromptSegment, Turn

# Each is one token, with its space, in the usual tokenizers. Ids below 256 are in every vocabulary.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no time up out into may some
what about other than them its only""".split()  # noqa: SIM905
_FIRST_ID, _IDS = 32, 224


class Content:
    """It is new for each run, or a second run would be served from the first one's cache."""

    def __init__(self) -> None:
        self._salt = secrets.token_bytes(16)
        self.answers: dict[int, Any] = {}  # by span: what the server really said, where a later turn repeats it

    def ids(self, call: Turn) -> list[int]:
        return [
            token
            for span in call.prompt
            for token in self.answers.get(span.name) or (_FIRST_ID + byte % _IDS for byte in self._bytes(span))
        ]

    def text(self, call: Turn) -> str:
        return "".join(map(self._text, call.prompt))

    def messages(self, call: Turn) -> list[dict[str, str]]:
        messages: list[dict[str, str]] = []
        for span in call.prompt:
            role = "assistant" if span.name in self.answers else "user"
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            messages[-1]["content"] += self._text(span)
        return messages

    def _text(self, span: PromptSegment) -> str:
        return self.answers.get(span.name) or "".join(f" {_WORDS[byte % len(_WORDS)]}" for byte in self._bytes(span))

    def _bytes(self, span: PromptSegment) -> bytes:
        return hashlib.shake_128(b"%s%d" % (self._salt, span.name)).digest(span.length)
