"""Logprobs in OpenAI's two shapes. Each is an object of lists with an item for each token."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import orjson

from proxy.api.openai.protocol import Json
from proxy.processing.tokenizer import Tokenizer
from serving_core.rpc import baton_pb2 as pb

Columns = dict[str, bytes]  # each list as JSON without its brackets, so that it is written once and joined cheaply

_IMPOSSIBLE = -9999.0  # as OpenAI writes minus infinity, which JSON lacks
_SLICE_LOGPROBS = 256  # written between two turns of the event loop: about a millisecond's work
_SPACES = re.compile(b" *")
_WHITESPACE = re.compile(rb"\s*")


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[pb.Token]) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        raw = tokenizer.token_bytes(token_id)
        return {"token": _spelt(raw), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}

    content = [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in _alternatives(token)]}
        for token in tokens
    ]
    return {"content": content}


class CompletionLogprobs:
    """For one choice's answer, whose offsets run on from piece to piece."""

    def __init__(self, tokenizer: Tokenizer, skips_special: bool, offset: int) -> None:
        self._tokenizer = tokenizer
        self._skips_special = skips_special
        self._offset = offset  # characters that the text so far has begun

    def of(self, tokens: Sequence[pb.Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if not (self._skips_special and self._tokenizer.is_hidden(token.id)):
                self._offset += _characters(self._tokenizer.token_bytes(token.id))
        return _completion_logprobs(self._tokenizer, tokens, offsets)


class _PromptOffsets:
    """Finds where each of a prompt's tokens starts in its text.

    The tokens can spell more than the text has: a BOS, and the space that SentencePiece puts at the start and after a
    special token. They can also spell less, where a special token takes in the whitespace beside it.
    """

    def __init__(self, tokenizer: Tokenizer, text: str, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._text = text.encode()
        self._prompt = prompt
        self._index = 0  # of the next token
        self._at = 0  # in bytes
        self._offset = 0  # in characters
        self._at_a_start = True

    def next(self) -> int:
        token_id = self._prompt[self._index]
        raw = self._tokenizer.token_bytes(token_id)
        is_special = self._tokenizer.is_hidden(token_id)
        if self._at_a_start and raw.startswith(b" ") and self._has_an_added_space():
            raw = raw[1:]
        if not self._text.startswith(raw, self._at):
            past_whitespace = _end_of(_WHITESPACE, self._text, self._at)
            if self._text.startswith(raw, past_whitespace):
                self._advance_to(past_whitespace)
            elif is_special:
                raw = b""
            elif self._text.startswith(raw.removeprefix(b" "), self._at):
                raw = raw.removeprefix(b" ")
        offset = self._offset
        self._advance_to(self._at + len(raw))
        self._index += 1
        self._at_a_start = is_special
        return offset

    def _has_an_added_space(self) -> bool:
        """Whether the tokens from here on start with more spaces than the text does."""
        spaces = 0
        for index in range(self._index, len(self._prompt)):
            raw = self._tokenizer.token_bytes(self._prompt[index])
            spaces += _end_of(_SPACES, raw, 0)
            if raw.strip(b" "):
                break
        return spaces > _end_of(_SPACES, self._text, self._at) - self._at

    def _advance_to(self, at: int) -> None:
        self._offset += _characters(self._text[self._at : at])
        self._at = at


async def prompt_logprobs(
    tokenizer: Tokenizer, text: str, prompt: Sequence[int], scores: Sequence[pb.Token]
) -> Columns:
    """`scores` start at the second token. Nothing predicts the first, so it has no logprob."""
    offsets = _PromptOffsets(tokenizer, text, prompt)
    first = {
        "tokens": [_spelt(tokenizer.token_bytes(prompt[0]))],
        "token_logprobs": [None],
        "top_logprobs": [None],
        "text_offset": [offsets.next()],
    }

    def write(tokens: Sequence[pb.Token]) -> Json:
        return _completion_logprobs(tokenizer, tokens, [offsets.next() for _ in tokens])

    return _joined([columns_of(first), await in_slices(write, scores)])


async def in_slices(write: Callable[[Sequence[pb.Token]], Json], tokens: Sequence[pb.Token]) -> Columns:
    """What `write` gives for all the tokens. The event loop serves other requests between the slices."""
    size = _SLICE_LOGPROBS // (1 + len(tokens[0].top_ids)) if tokens else 1
    slices = [columns_of(write(tokens[:size]))]
    for start in range(size, len(tokens), size):
        await asyncio.sleep(0)
        slices.append(columns_of(write(tokens[start : start + size])))
    return _joined(slices)


def columns_of(logprobs: Json) -> Columns:
    return {name: orjson.dumps(items)[1:-1] for name, items in logprobs.items()}


def as_json(parts: Sequence[Columns]) -> Json:
    """The parts' lists end to end, for orjson."""
    return {name: orjson.Fragment(b"[%b]" % items) for name, items in _joined(parts).items()}


def _joined(parts: Sequence[Columns]) -> Columns:
    lists = defaultdict[str, list[bytes]](list)
    for part in parts:
        for name, items in part.items():
            lists[name].append(items)
    return {name: b",".join(filter(None, items)) for name, items in lists.items()}


def _completion_logprobs(tokenizer: Tokenizer, tokens: Sequence[pb.Token], offsets: list[int]) -> Json:
    def spell(token_id: int) -> str:
        return _spelt(tokenizer.token_bytes(token_id))

    def likeliest(token: pb.Token) -> dict[str, float]:
        candidates = [*_alternatives(token), (token.id, token.logprob)]
        return {spell(token_id): max(logprob, _IMPOSSIBLE) for token_id, logprob in candidates}

    return {
        "tokens": [spell(token.id) for token in tokens],
        "token_logprobs": [max(token.logprob, _IMPOSSIBLE) for token in tokens],
        "top_logprobs": [likeliest(token) for token in tokens],
        "text_offset": offsets,
    }


def _alternatives(token: pb.Token) -> list[tuple[int, float]]:
    return list(zip(token.top_ids, token.top_logprobs, strict=True))


def _end_of(run: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start


def _characters(raw: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _spelt(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:  # a part of a character: as OpenAI writes it, which keeps such tokens distinct
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
