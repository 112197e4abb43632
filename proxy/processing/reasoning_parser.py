"""Separates the reasoning that opens an answer, such as <think>...</think>, from the content, as it streams."""

from dataclasses import dataclass
from enum import Enum, auto

from proxy.processing.partial_tag import partial_tag_start


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags that a model writes around its reasoning."""

    opener: str
    closer: str
    channel_name: str = ""  # plain text that follows the opener, where that opens a named channel

    @property
    def start(self) -> str:
        """All that comes before the reasoning itself."""
        return self.opener + self.channel_name


THINK = ReasoningFormat("<think>", "</think>")
_FORMATS = (
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningFormat("<|channel>", "<channel|>", channel_name="thought\n"),  # Gemma 4
)
TAGS = tuple(tag for known in _FORMATS for tag in (known.opener, known.closer))


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    for known in _FORMATS:
        if known.opener in template_source or known.closer in template_source:
            return known
    return None


class _State(Enum):
    START = auto()
    REASONING = auto()
    AFTER_REASONING = auto()  # in the whitespace before the content
    CONTENT = auto()


class ReasoningParser:
    """Splits one answer's text into reasoning and content. The result does not depend on where tokens end."""

    def __init__(self, reasoning_format: ReasoningFormat = THINK, *, opened: bool) -> None:
        """`opened` says that the prompt ends with the opening tag, as some templates write it."""
        self._start = reasoning_format.start
        self._closer = reasoning_format.closer
        self._state = _State.REASONING if opened else _State.START
        self._leading_space: list[str] = []  # it is content if no reasoning follows
        self._held = ""  # what may be the start of a tag

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Take more of the answer, and return the reasoning and the content that are now certain."""
        text = self._held + text
        self._held = ""
        reasoning = ""
        if self._state is _State.START:
            text = self._read_start(text, last=last)
        if self._state is _State.REASONING:
            reasoning, text = self._read_reasoning(text, last=last)
        if self._state is _State.AFTER_REASONING:
            text = text.lstrip()
            if text:
                self._state = _State.CONTENT
        return reasoning, text

    def _read_start(self, text: str, *, last: bool) -> str:
        """Return the text for the next state, once it is known whether reasoning opens the answer."""
        stripped = text.lstrip()
        self._leading_space.append(text[: len(text) - len(stripped)])
        if stripped.startswith(self._start):
            self._state = _State.REASONING
            return stripped.removeprefix(self._start)
        if self._start.startswith(stripped) and not last:
            self._held = stripped
            return ""
        self._state = _State.CONTENT
        return "".join(self._leading_space) + stripped

    def _read_reasoning(self, text: str, *, last: bool) -> tuple[str, str]:
        """Return the reasoning, and the text after its closing tag."""
        reasoning, closer, rest = text.partition(self._closer)
        if closer:
            self._state = _State.AFTER_REASONING
        elif not last:
            safe_chars = partial_tag_start(reasoning, self._closer)
            self._held = reasoning[safe_chars:]
            reasoning = reasoning[:safe_chars]
        return reasoning, rest
