"""Text to tokens and back, with the tokenizer and chat template that a worker sent."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a printable byte as itself, and the n-th other byte as character 256 + n."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


class Codec:
    """Making one, and encoding, are slow enough to belong off the event loop."""

    def __init__(self, model: pb.TextModel) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # a second to import

        self.end_token_ids = list(model.end_token_ids)
        self._tokenizer = Tokenizer.from_str(model.tokenizer_json)
        self._template, self._special_tokens = model.chat_template, dict(model.special_tokens)
        self._render = render_jinja_template
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._byte_level = isinstance(self._tokenizer.decoder, decoders.ByteLevel)

    def encode(self, text: str, max_tokens: int, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > max_tokens * self._longest_token:  # tokenizing takes some 250 bytes of memory a character
            raise InvalidRequest(
                f"A prompt of {len(text)} characters exceeds the maximum context length of {max_tokens} tokens.",
                "prompt",
            )
        if not text:
            return []  # not a lone BOS: an empty prompt is refused under every tokenizer
        # Unlike `encode`, the batch call lets go of the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(
        self, messages: Sequence[dict[str, str]], max_tokens: int, *, add_special_tokens: bool = False
    ) -> list[int]:
        if not self._template:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        try:
            rendered, _ = self._render(
                [list(messages)], chat_template=self._template, add_generation_prompt=True, **self._special_tokens
            )
        except Exception as error:  # a template is a program, and may raise anything at messages that it dislikes
            raise InvalidRequest(f"The model's chat template refused these messages: {error}", "messages") from None
        return self.encode(rendered[0], max_tokens, add_special_tokens=add_special_tokens)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def token_bytes(self, token_id: int) -> bytes:
        """One token's own bytes, which may be a part of a character."""
        piece = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in piece)
        if len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">"):  # SentencePiece's byte fallback
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()
