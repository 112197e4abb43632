"""Separates the `<think>` text that opens an answer from the rest, as it streams."""

from enum import Enum, auto

from proxy.text_stream import start_of_overlap

OPENER, CLOSER = "<think>", "</think>"


class _Stage(Enum):
    START = auto()
    THINKING = auto()
    AFTER = auto()  # the space between the thought and the answer
    ANSWERING = auto()


class ReasoningReader:
    def __init__(self, *, opened: bool) -> None:
        """`opened`: the prompt ends with the opener, as some templates write it."""
        self._stage, self._held = _Stage.THINKING if opened else _Stage.START, ""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage is _Stage.START:
            if text.lstrip().startswith(OPENER):
                self._stage, text = _Stage.THINKING, text.lstrip().removeprefix(OPENER)
            elif OPENER.startswith(text.lstrip()) and not last:
                self._held, text = text, ""
            else:
                self._stage = _Stage.ANSWERING
        if self._stage is _Stage.THINKING:
            reasoning, closed, text = text.partition(CLOSER)
            if closed:
                self._stage = _Stage.AFTER
            elif not last:
                safe = start_of_overlap(reasoning, CLOSER)
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if self._stage is _Stage.AFTER and (text := text.lstrip()):
            self._stage = _Stage.ANSWERING
        return reasoning, text
