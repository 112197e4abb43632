"""A table of each token's text, for the tokens whose text does not depend on their neighbours."""

import re
from typing import Any

import orjson
import tokenizers

_BYTE_TOKEN = re.compile("<0x..>")  # byte fallback decodes a run of these together


class TokenTexts(dict[int, str | None]):
    """What a token adds to any text that is not empty and ends in a whole character. It is filled as it is read.

    It has None for a token that must be decoded with its neighbours: a part of a character, a raw byte, an added token
    (which may be skipped), and every token of a decoder that is not known to work token by token.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        self._added_ids = set(backend.get_added_tokens_decoder())
        decoder = backend.decoder
        self._is_usable = decoder is not None and _works_token_by_token(orjson.loads(decoder.__getstate__()))

    def __missing__(self, token_id: int) -> str | None:
        text = self._own_text(token_id) if self._is_usable else None
        self[token_id] = text
        return text

    def _own_text(self, token_id: int) -> str | None:
        name = self._backend.id_to_token(token_id)
        if name is None or token_id in self._added_ids or _BYTE_TOKEN.fullmatch(name):
            return None
        # A text's first token may lose a space, so the token is decoded after itself.
        alone: str = self._backend.decode([token_id], skip_special_tokens=False)
        twice: str = self._backend.decode([token_id, token_id], skip_special_tokens=False)
        if "\ufffd" in alone:
            return None
        return twice[len(alone) :] or None


def _works_token_by_token(decoder: dict[str, Any]) -> bool:
    """Whether the decoder maps each token by itself and joins the results, apart from the start of the text.

    These are the byte-level decoder, and SentencePiece's in its two forms.
    """
    steps = decoder["decoders"] if decoder["type"] == "Sequence" else [decoder]
    kinds = [step["type"] for step in steps]
    if kinds in (["ByteLevel"], ["Metaspace"], ["Replace", "ByteFallback", "Fuse"]):
        return True
    if kinds == ["Replace", "ByteFallback", "Fuse", "Strip"]:
        return bool(steps[-1]["start"] <= 1 and steps[-1]["stop"] == 0)
    return False
