"""Text to tokens and back, with the tokenizer that a worker sent."""

import contextlib
import itertools
import re
import threading
from collections.abc import Iterator

import tokenizers
from tokenizers import decoders

from proxy import limits
from proxy.processing import reasoning_parser
from proxy.processing.tool_parser import HERMES, MISTRAL
from serving_core.errors import ContextOverflow, InvalidRequest
from serving_core.rpc import baton_pb2 as pb


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a printable byte as itself, and the n-th other byte as character 256 + n."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
_LONG = 1024
_CHARS_PER_TOKEN = 6  # more than prose or code has, so a text with this many for each token of the context seldom fits
_WINDOW_CHARS = 1 << 15
_HUGE_CHARS = 1 << 20  # tokenizing takes some 250 bytes of memory a character
# The tags that Baton reads in an answer. They are decoded as text even where they are special tokens.
MARKERS = (HERMES.opener, HERMES.closer, MISTRAL.opener, *reasoning_parser.TAGS)


def token_ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    """With no BOS added. Unlike `encode`, the batch call lets go of the GIL."""
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _added_around_a_text(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before any text, and those that it puts after."""
    sample = tokenizer.encode("a")
    leading = len(list(itertools.takewhile(bool, sample.special_tokens_mask)))
    trailing = sum(sample.special_tokens_mask) - leading
    return sample.ids[:leading], sample.ids[len(sample.ids) - trailing :]


class Tokenizer:
    """Making one, and encoding, are slow enough to belong off the event loop."""

    def __init__(self, model: pb.TextModel) -> None:
        self.end_token_ids = list(model.end_token_ids)
        self.backend = tokenizers.Tokenizer.from_str(model.tokenizer_json)
        self._added = self.backend.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._hidden = {i for i, token in self._added.items() if token.special and token.content not in MARKERS}
        self._bos = self.backend.token_to_id(model.special_tokens.get("bos_token", ""))
        self._longest_token = max(map(len, self.backend.get_vocab()))
        self._byte_level = isinstance(self.backend.decoder, decoders.ByteLevel)
        self._before, self._after = _added_around_a_text(self.backend)
        self._huge_text_lock = threading.Lock()

    def encode(
        self, text: str, max_tokens: int, *, add_special_tokens: bool = True, allow_overflow: bool = False
    ) -> list[int]:
        """`allow_overflow` lets there be more than `max_tokens`, for a caller that counts or shortens them."""
        with self.limit_cost(text, max_tokens, allow_overflow=allow_overflow):
            ids = token_ids(self.backend, text)
        return self.with_special_tokens(ids) if add_special_tokens else ids

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Add what the tokenizer adds to a text, but no second BOS."""
        if not ids:
            return []  # not a lone BOS: an empty prompt is refused under every tokenizer
        has_own_bos = self._before == ids[:1] == [self._bos]
        return ([] if has_own_bos else self._before) + ids + self._after

    @contextlib.contextmanager
    def limit_cost(self, text: str, max_tokens: int, *, allow_overflow: bool) -> Iterator[None]:
        """Bounds the cost of tokenizing `text` in the block. Huge texts take turns, and hopeless ones are refused."""
        most_chars = max_tokens * self._longest_token
        if allow_overflow:
            most_chars = max(most_chars, limits.TOKENIZE_CHARS)
            if len(text) > most_chars:
                raise InvalidRequest(f"A prompt of {len(text)} characters exceeds the limit of {most_chars}.", "prompt")
        elif len(text) > most_chars or self._is_surely_over(text, max_tokens):
            detail = f"A prompt of {len(text)} characters has more. Shorten the prompt."
            raise ContextOverflow(max_tokens, detail, "prompt")
        with self._huge_text_lock if len(text) > _HUGE_CHARS else contextlib.nullcontext():
            yield

    def _is_surely_over(self, text: str, max_tokens: int) -> bool:
        """Count a suspiciously long text's tokens a window at a time, and only until there are too many."""
        if len(text) <= max(max_tokens * _CHARS_PER_TOKEN, _WINDOW_CHARS):
            return False
        tokens = 0
        for start in range(0, len(text), _WINDOW_CHARS):
            window = text[start : start + _WINDOW_CHARS]
            tokens += len(token_ids(self.backend, window))
            if tokens > max_tokens + self._longest_token:
                return True
            tokens -= self._longest_token  # the cut may have broken a token into as many
        return False

    def decode(self, ids: list[int], *, skip_special: bool = True) -> str:
        if skip_special:
            ids = [token_id for token_id in ids if token_id not in self._hidden]
        if len(ids) > _LONG:  # again, the batch call lets go of the GIL
            return str(self.backend.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def is_hidden(self, token_id: int) -> bool:
        return token_id in self._hidden

    def added_token_id(self, marker: str) -> int | None:
        return self._added_ids.get(marker)

    def token_name(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """One token's own bytes, which may be a part of a character."""
        piece = self.token_name(token_id)
        if token_id in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in piece)
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):  # SentencePiece's byte fallback
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()
