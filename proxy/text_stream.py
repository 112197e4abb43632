"""Turns an answer's tokens into text as they come: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT = 4  # prompt tokens decoded ahead of the answer, because some tokenizers drop a leading space
_BROKEN = "\ufffd"


class TextStream:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        min_tokens: int = 0,
        *,
        keep_stop: bool = False,
    ) -> None:
        """A stop string that the first `min_tokens` tokens complete is ordinary text."""
        self.stopped = False
        self._decode, self._stops, self._keep_stop = decode, stops, keep_stop
        self._tokens_to_go = min_tokens + 1
        self._held = ""  # decoded, but perhaps the start of a stop string
        # A few tokens already decoded, then those not yet.
        endings = (list(prompt[-count:]) for count in range(_CONTEXT, _CONTEXT + 4))
        self._window = next((ending for ending in endings if not decode(ending).endswith(_BROKEN)), [])
        self._settled, self._settled_text = len(self._window), decode(self._window)

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        self._window.append(token)
        self._tokens_to_go -= 1
        fresh = self._fresh()
        if not fresh or fresh.endswith(_BROKEN):  # the next token may complete the character
            return ""
        del self._window[: self._settled]
        self._settled, self._settled_text = len(self._window), self._decode(self._window)
        return self._release(fresh)

    def finish(self) -> str:
        """What was held back in vain."""
        if self.stopped:
            return ""
        text = self._release(self._fresh())
        return text if self.stopped else text + self._held

    def _fresh(self) -> str:
        text = self._decode(self._window)
        if text.startswith(self._settled_text):
            return text[len(self._settled_text) :]
        return self._decode(self._window[self._settled :])  # under byte fallback, one bad byte spoils its whole run

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        # The stop string that is completed first wins, so the result does not depend on where tokens end.
        starts = ((stop, text.find(stop, max(0, len(self._held) - len(stop) + 1))) for stop in self._stops)
        if self._tokens_to_go <= 0 and (found := [(at + len(stop), at) for stop, at in starts if at >= 0]):
            self.stopped, (end, start) = True, min(found)
            return text[: end if self._keep_stop else start]
        safe = min((start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def start_of_overlap(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
