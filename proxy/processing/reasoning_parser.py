"""Separates the `<think>` text that opens an answer from the rest, as it streams."""

from dataclasses import dataclass
from enum import Enum, auto

from proxy.processing.partial_tag import partial_tag_start


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags that a model writes around its thought."""

    opener: str
    closer: str


THINK = ReasoningFormat("<think>", "</think>")
_FORMATS = (THINK, ReasoningFormat("[THINK]", "[/THINK]"), ReasoningFormat("<seed:think>", "</seed:think>"))
TAGS = tuple(tag for form in _FORMATS for tag in (form.opener, form.closer))


def format_of(template_source: str) -> ReasoningFormat | None:
    return next((form for form in _FORMATS if form.opener in template_source or form.closer in template_source), None)


class _Stage(Enum):
    START = auto()
    THINKING = auto()
    AFTER = auto()  # the space between the thought and the answer
    ANSWERING = auto()


class ReasoningParser:
    def __init__(self, form: ReasoningFormat = THINK, *, opened: bool) -> None:
        """`opened`: the prompt ends with the opener, as some templates write it."""
        self._form = form
        self._stage = _Stage.THINKING if opened else _Stage.START
        self._leading_space: list[str] = []  # which is content if no thought follows
        self._held = ""  # what may be the start of a tag

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text = self._held + text
        self._held = reasoning = ""
        if self._stage is _Stage.START:
            text = self._read_start(text, last=last)
        if self._stage is _Stage.THINKING:
            reasoning, closed, text = text.partition(self._form.closer)
            if closed:
                self._stage = _Stage.AFTER
            elif not last:
                safe = partial_tag_start(reasoning, self._form.closer)
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if self._stage is _Stage.AFTER and (text := text.lstrip()):
            self._stage = _Stage.ANSWERING
        return reasoning, text

    def _read_start(self, text: str, *, last: bool) -> str:
        """The text for the next stage, once it is known whether a thought opens the answer."""
        words = text.lstrip()
        self._leading_space.append(text[: len(text) - len(words)])
        if words.startswith(self._form.opener):
            self._stage = _Stage.THINKING
            return words.removeprefix(self._form.opener)
        if self._form.opener.startswith(words) and not last:
            self._held = words
            return ""
        self._stage = _Stage.ANSWERING
        return "".join(self._leading_space) + words
