"""Turns an answer's tokens into text as they come: whole characters only, and no part of a stop string.

A token costs the same however long the answer is, and whatever came before it.
"""

import functools
from collections.abc import Callable, Sequence

from proxy.processing.request import OutputOptions
from proxy.processing.stop_checker import StopChecker
from proxy.processing.tokenizer import Tokenizer, token_ids

Decode = Callable[[list[int]], str]

_CHARACTER_TOKENS = 4  # the most that one character can span, as it has up to four bytes
_MOST_PENDING = 16  # tokens in a row that leave the text's end in doubt, before all but that end is shown
_BROKEN = "\ufffd"


class Detokenizer:
    """Decodes a short window of tokens again for each new one, as a token's text depends on its neighbours."""

    def __init__(self, decode: Decode, before: Sequence[int]) -> None:
        """`before`: the tokens whose text this goes on from. With none, SentencePiece drops the first word's space."""
        self._decode = decode
        self._window = _last_whole_characters(decode, before)  # a few tokens already shown, then the pending ones
        self._shown = len(self._window)
        self._shown_text = decode(self._window)
        self._withheld = ""  # an unfinished character that starts among the shown tokens
        self._pending_text = ""

    def push(self, token: int) -> str:
        """The text that no later token can change."""
        self._window.append(token)
        text = self._decode_pending()
        if text == self._pending_text and self._has_no_text(token):
            self._window.pop()
            return ""
        # Under byte fallback, the marks for a character's bytes shrink to one once it is whole, even U+FFFD's own.
        is_whole = not text.endswith(_BROKEN) or len(text) < len(self._pending_text)
        if text and is_whole:
            self._start_window_at(self._shown)
            return text
        self._pending_text = text
        if len(self._window) - self._shown < _MOST_PENDING:
            return ""
        self._start_window_at(len(self._window) - _CHARACTER_TOKENS)
        if self._shown_text.endswith(_BROKEN):  # the next token may complete that character
            self._shown_text = self._shown_text[:-1]
            self._withheld = self._pending_text = _BROKEN
        return text.removesuffix(self._withheld)

    def finish(self) -> str:
        return self._pending_text

    def _decode_pending(self) -> str:
        text = self._decode(self._window)
        if text.startswith(self._shown_text):
            return text[len(self._shown_text) :]
        # Under byte fallback, one bad byte spoils its whole run.
        return self._withheld + self._decode(self._window[self._shown :])

    def _has_no_text(self, token: int) -> bool:
        """As a hidden special token. It is decoded twice over because a lone space may be dropped."""
        return not self._decode([token, token])

    def _start_window_at(self, start: int) -> None:
        del self._window[:start]
        self._shown = len(self._window)
        self._shown_text = self._decode(self._window)
        self._withheld = self._pending_text = ""


class IncrementalDetokenizer:
    """One choice's text, up to its first stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], options: OutputOptions) -> None:
        decode = functools.partial(tokenizer.decode, skip_special=options.skip_special_tokens)
        context_ids = _context_ids(tokenizer, prompt_ids) if options.continues_prompt else ()
        self._decoder = Detokenizer(decode, context_ids)
        self._stop_checker = StopChecker(options.stop, include_stop_str=options.include_stop_str)
        self._options = options
        self._num_tokens = 0

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stop_checker.stopped

    def push(self, token_id: int) -> str:
        """Take the next token, and return the text that is now safe to show."""
        self._num_tokens += 1
        text = self._decoder.push(token_id)
        return self._check_stop(text) if text and self._options.stop else text

    def finish(self) -> str:
        """Return the text that was held back: a broken character, or the start of a stop string."""
        if self.stopped:
            return ""
        return self._check_stop(self._decoder.finish()) + self._stop_checker.finish()

    def _check_stop(self, text: str) -> str:
        return self._stop_checker.push(text, may_stop=self._num_tokens > self._options.min_tokens)


def _context_ids(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Sequence[int]:
    """Tokens for an answer's text to go on from, so that SentencePiece keeps the space at its start."""
    if tokenizer.decode(list(prompt_ids[-1:])):
        return prompt_ids
    return token_ids(tokenizer.backend, ".")  # a token with no text would not keep the space


def _last_whole_characters(decode: Decode, tokens: Sequence[int]) -> list[int]:
    """A few last tokens that decode cleanly. Under byte fallback, that depends on where they start."""
    for count in range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS):
        ending = list(tokens[-count:])
        if not decode(ending).endswith(_BROKEN):
            return ending
    return []
