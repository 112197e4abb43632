"""Text to tokens and back, with the tokenizer that a worker sent."""

import re

from tokenizers import Tokenizer, decoders

from proxy import limits, reasoning
from proxy.tool_calls import HERMES
from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a printable byte as itself, and the n-th other byte as character 256 + n."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
_LONG = 1024
_MARKERS = (HERMES.opener, HERMES.closer, reasoning.OPENER, reasoning.CLOSER)  # text, even where they are special


class Codec:
    """Making one, and encoding, are slow enough to belong off the event loop."""

    def __init__(self, model: pb.TextModel) -> None:
        self.end_token_ids = list(model.end_token_ids)
        self._tokenizer = Tokenizer.from_str(model.tokenizer_json)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._hidden = {i for i, token in self._added.items() if token.special and token.content not in _MARKERS}
        self._bos = self._tokenizer.token_to_id(model.special_tokens.get("bos_token", ""))
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._byte_level = isinstance(self._tokenizer.decoder, decoders.ByteLevel)

    def encode(self, text: str, max_tokens: int, *, add_special_tokens: bool = True, to_cut: bool = False) -> list[int]:
        """`to_cut`: the caller only counts or shortens the tokens, so there may be more than `max_tokens` of them."""
        # Tokenizing takes some 250 bytes of memory a character.
        if len(text) > (most := max(max_tokens * self._longest_token, limits.TOKENIZE_CHARS * to_cut)):
            limit = f"the limit of {most}" if to_cut else f"the maximum context length of {max_tokens} tokens"
            raise InvalidRequest(f"A prompt of {len(text)} characters exceeds {limit}.", "prompt")
        if not text:
            return []  # not a lone BOS: an empty prompt is refused under every tokenizer
        # Unlike `encode`, the batch call lets go of the GIL.
        ids = list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        has_own_bos = add_special_tokens and ids[:2] == [self._bos] * 2 and self._adds_bos()
        return ids[1:] if has_own_bos else ids

    def decode(self, ids: list[int]) -> str:
        return self.spell([token for token in ids if token not in self._hidden])

    def spell(self, ids: list[int]) -> str:
        """With the special tokens."""
        if len(ids) > _LONG:  # again, the batch call lets go of the GIL
            return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def is_hidden(self, token_id: int) -> bool:
        return token_id in self._hidden

    def token_of(self, marker: str) -> int | None:
        return self._added_ids.get(marker)

    def token_name(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    def _adds_bos(self) -> bool:
        return bool(self._tokenizer.encode("").ids[:1] == [self._bos])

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
