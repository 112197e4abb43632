"""Turns an answer's tokens into text as they come: whole characters only, and no part of a stop string.

A token costs the same however long the answer is, and whatever came before it.
"""

import bisect
from collections.abc import Callable, Sequence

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

    def __init__(
        self,
        decode: Decode,
        before: Sequence[int],
        stops: Sequence[str],
        min_tokens: int = 0,
        *,
        keep_stop: bool = False,
    ) -> None:
        """A stop string that the first `min_tokens` tokens complete is ordinary text."""
        self.stopped = False
        self._detokenizer = Detokenizer(decode, before)
        self._stops = sorted(stops)
        self._first_characters = "".join({stop[0] for stop in stops})
        self._keep_stop = keep_stop
        self._tokens_to_go = min_tokens + 1
        self._held = ""  # decoded, but perhaps the start of a stop string

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        self._tokens_to_go -= 1
        fresh = self._detokenizer.push(token)
        return self._release(fresh) if fresh and self._stops else fresh

    def finish(self) -> str:
        """What was held back in vain."""
        if self.stopped:
            return ""
        text = self._release(self._detokenizer.finish())
        return text if self.stopped else text + self._held

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        found = self._find_stops(text) if self._tokens_to_go <= 0 else []
        if found:
            self.stopped = True
            # The stop string that is completed first wins, so the result does not depend on where tokens end.
            end, start = min(found)
            return text[: end if self._keep_stop else start]
        safe = self._start_of_partial_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _find_stops(self, text: str) -> list[tuple[int, int]]:
        """The end and start of each stop string that ends after the held text."""
        found = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                found.append((start + len(stop), start))
        return found

    def _start_of_partial_stop(self, text: str) -> int:
        """What lies before it is released, so no place is ruled out twice."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                ending = text[start:]
                following = bisect.bisect_right(self._stops, ending)  # if any stop string extends it, this one does
                if following < len(self._stops) and self._stops[following].startswith(ending):
                    return start
        return len(text)


def start_of_overlap(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts. For short markers."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def _last_whole_characters(decode: Decode, tokens: Sequence[int]) -> list[int]:
    """A few last tokens that decode cleanly. Under byte fallback, that depends on where they start."""
    for count in range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS):
        ending = list(tokens[-count:])
        if not decode(ending).endswith(_BROKEN):
            return ending
    return []
