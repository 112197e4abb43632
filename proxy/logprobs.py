"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence

from proxy.codec import Codec
from proxy.schema import Json
from serving_core.messages import baton_pb2 as pb

_IMPOSSIBLE = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


def chat_logprobs(codec: Codec, tokens: Sequence[pb.Token]) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        raw = codec.token_bytes(token_id)
        return {"token": _spelt(raw), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}

    content = [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in _alternatives(token)]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For one choice, whose offsets run on from piece to piece."""

    def __init__(self, codec: Codec, skips_special: bool) -> None:
        self._skips_special = skips_special
        self._codec, self._offset = codec, 0  # characters that the tokens so far have begun

    def of_prompt(self, text: str, first_token: int, scores: Sequence[pb.Token]) -> Json:
        """Nothing predicts the first token, so it has no logprob."""
        raw = self._codec.token_bytes(first_token)
        # The text lacks a BOS, or a first space, that the tokenizer added.
        self._offset = next((_characters(part) for part in (raw, raw[1:]) if text.encode().startswith(part)), 0)
        first: Json = {"tokens": [_spelt(raw)], "token_logprobs": [None], "top_logprobs": [None], "text_offset": [0]}
        both, self._offset = joined(first, self.of(scores, in_prompt=True)), len(text)
        return both

    def of(self, tokens: Sequence[pb.Token], *, in_prompt: bool = False) -> Json:
        def spell(token_id: int) -> str:
            return _spelt(self._codec.token_bytes(token_id))

        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if in_prompt or not (self._skips_special and self._codec.is_hidden(token.id)):
                self._offset += _characters(self._codec.token_bytes(token.id))
        return {
            "tokens": [spell(token.id) for token in tokens],
            "token_logprobs": [max(token.logprob, _IMPOSSIBLE) for token in tokens],
            "top_logprobs": [
                {
                    spell(i): max(logprob, _IMPOSSIBLE)
                    for i, logprob in [*_alternatives(token), (token.id, token.logprob)]
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }


def joined(before: Json, after: Json) -> Json:
    return {name: before[name] + after[name] for name in after}


def _alternatives(token: pb.Token) -> list[tuple[int, float]]:
    return list(zip(token.top_ids, token.top_logprobs, strict=True))


def _characters(raw: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _spelt(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:  # a part of a character: as OpenAI writes it, which keeps such tokens distinct
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
