"""Pieces of an answer in OpenAI's shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from proxy.intake import Order
from proxy.journey import Ending, Piece
from proxy.schema import Chat
from serving_core.messages import baton_pb2 as pb

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order) -> None:
        self._order, self._started = order, False
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if order.body.stream else self.whole_object,
            "created": int(time.time()),
            "model": order.model.info.model,
        }

    def whole(self, pieces: Sequence[Piece]) -> Json:
        ending = pieces[-1].ending
        assert ending
        piece = Piece("".join(piece.text for piece in pieces), [t for piece in pieces for t in piece.tokens], ending)
        return {**self._head, "choices": [self._choice(piece)], "usage": self._usage(ending), "baton": ending.route}

    def chunks(self, piece: Piece) -> list[Json]:
        """The stream's events for a piece. The last of all tells the route."""
        chunks: list[Json] = [{**self._head, "choices": [self._choice(piece)]}]
        if self._order.body.stream_options.include_usage:
            chunks[0]["usage"] = None
            if piece.ending:
                chunks.append({**self._head, "choices": [], "usage": self._usage(piece.ending)})
        if piece.ending:
            chunks[-1]["baton"] = piece.ending.route
        return chunks

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json: ...

    def _choice(self, piece: Piece) -> Json:
        choice = {
            "index": 0,
            **self._content(piece.text),
            "logprobs": self._logprobs(piece.tokens) if self._order.job.sampling.HasField("logprobs") else None,
            "finish_reason": piece.ending.finish_reason if piece.ending else None,
        }
        if self._order.body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        self._started = True
        return choice

    def _usage(self, ending: Ending) -> Json:
        prompt_tokens = len(self._order.job.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": ending.completion_tokens,
            "total_tokens": prompt_tokens + ending.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
        }

    def _spell(self, token_id: int) -> str:
        raw = self._order.model.codec.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # a part of a character: as OpenAI writes it, which keeps such tokens distinct
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0  # characters that the tokens so far have begun

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._order.model.codec.token_bytes(token.id))
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {self._spell(i): logprob for i, logprob in [*_alternatives(token), (token.id, token.logprob)]}
                for token in tokens
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        message = {"content": text} if self._started else {"role": "assistant", "content": text}
        return {"delta" if self._order.body.stream else "message": message}

    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            raw = self._order.model.codec.token_bytes(token_id)
            return {"token": self._spell(token_id), "logprob": logprob, "bytes": list(raw)}

        return {
            "content": [
                {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in _alternatives(token)]}
                for token in tokens
            ]
        }


def reply_to(order: Order) -> Reply:
    return ChatReply(order) if isinstance(order.body, Chat) else CompletionReply(order)


def _alternatives(token: pb.Token) -> list[tuple[int, float]]:
    return list(zip(token.top_ids, token.top_logprobs, strict=True))
