"""Finds where each of a prompt's tokens starts in its text, in characters."""

import re
from collections.abc import Sequence

from proxy.processing.tokenizer import Tokenizer

_SPACES = re.compile(b" *")
_WHITESPACE = re.compile(rb"\s*")


class PromptOffsets:
    """Walks a prompt's tokens and its text together.

    The tokens can spell more than the text has: a BOS, and the space that SentencePiece puts at the start and after a
    special token. They can also spell less, where a special token takes in the whitespace beside it.
    """

    def __init__(self, tokenizer: Tokenizer, text: str, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._text = text.encode()
        self._prompt_ids = prompt_ids
        self._next_token = 0
        self._byte_offset = 0
        self._char_offset = 0
        self._may_have_added_space = True

    def next(self) -> int:
        """Return the offset of the next token, and move past it."""
        token_id = self._prompt_ids[self._next_token]
        raw = self._tokenizer.token_bytes(token_id)
        is_special = self._tokenizer.is_hidden(token_id)
        if self._may_have_added_space and raw.startswith(b" ") and self._has_added_space():
            raw = raw[1:]
        if not self._text.startswith(raw, self._byte_offset):
            raw = self._realign(raw, is_special=is_special)
        offset = self._char_offset
        self._advance_to(self._byte_offset + len(raw))
        self._next_token += 1
        self._may_have_added_space = is_special
        return offset

    def _realign(self, raw: bytes, *, is_special: bool) -> bytes:
        """The text does not go on with the token. Move to where it does, or return the part of it that the text has."""
        past_whitespace = _end_of_run(_WHITESPACE, self._text, self._byte_offset)
        if self._text.startswith(raw, past_whitespace):
            self._advance_to(past_whitespace)
            return raw
        if is_special:
            return b""
        without_space = raw.removeprefix(b" ")
        return without_space if self._text.startswith(without_space, self._byte_offset) else raw

    def _has_added_space(self) -> bool:
        """Whether the tokens from here on start with more spaces than the text does."""
        token_spaces = 0
        for index in range(self._next_token, len(self._prompt_ids)):
            raw = self._tokenizer.token_bytes(self._prompt_ids[index])
            token_spaces += _end_of_run(_SPACES, raw, 0)
            if raw.strip(b" "):
                break
        text_spaces = _end_of_run(_SPACES, self._text, self._byte_offset) - self._byte_offset
        return token_spaces > text_spaces

    def _advance_to(self, byte_offset: int) -> None:
        self._char_offset += count_characters(self._text[self._byte_offset : byte_offset])
        self._byte_offset = byte_offset


def count_characters(raw: bytes) -> int:
    """How many characters start in these bytes of UTF-8. A byte that continues one is 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _end_of_run(run: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start
