"""A reply in OpenAI's shapes: the events of a stream, or one body.

All of it is written on the event loop. What is long is written in slices, between which other requests are served.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence

import orjson

from proxy.api.openai.choice_writers import ChatWriter, CompletionWriter, Echo, KeptAnswer
from proxy.api.openai.protocol import Chat, Completion, Json
from proxy.processing.output_processor import FinishInfo, OutputDelta
from proxy.processing.request import GenerationRequest


class ResponseBuilder:
    """Give it each piece: through `chunks` for a stream, or else through `keep`, and then call `whole`."""

    def __init__(self, body: Completion | Chat, order: GenerationRequest, request_id: str = "") -> None:
        self._body = body
        self._unfinished = len(order.prompts) * body.n
        self._echoes: list[Echo | None] = []  # by prompt
        self._writers: Sequence[ChatWriter | CompletionWriter]
        if isinstance(body, Chat):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
            with_logprobs = bool(body.logprobs)
            self._writers = [ChatWriter(order, body) for _ in range(self._unfinished)]
        else:
            prefix = "cmpl"
            kind = "text_completion"
            with_logprobs = body.logprobs is not None
            self._echoes = [
                Echo(order.model.tokenizer, ticket, body.n) if body.echo else None for ticket in order.prompts
            ]
            self._writers = [CompletionWriter(order, body, echo) for echo in self._echoes for _ in range(body.n)]
        self._kept = [] if body.stream else [KeptAnswer(with_logprobs=with_logprobs) for _ in self._writers]
        self._head = {
            "id": f"{prefix}-{request_id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or order.model.names[0],
        }
        self._prompt_tokens = sum(len(ticket.engine_request.prompt) for ticket in order.prompts)
        self._completion_tokens = 0
        self._endings: dict[int, FinishInfo] = {}  # each prompt's latest

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def keep(self, piece: OutputDelta) -> None:
        self._note(piece)
        self._kept[piece.index].add(piece)

    async def whole(self) -> AsyncIterator[bytes]:
        """The body in parts. A choice is written only when its part is asked for."""
        yield orjson.dumps(self._head).removesuffix(b"}") + b',"choices":['
        for index, answer in enumerate(self._kept):
            if index:
                yield b","
                await asyncio.sleep(0)
            choice = {"index": index, **await self._writers[index].whole(answer)}
            if self._body.return_token_ids:
                choice["token_ids"] = answer.token_ids.tolist()
            yield orjson.dumps(choice)
        yield b"]," + orjson.dumps({"usage": self._usage(), "baton": self._endings[0].route}).removeprefix(b"{")

    async def chunks(self, piece: OutputDelta) -> list[Json]:
        """The stream's events for a piece. The last of all tells the route."""
        self._note(piece)
        choice = {"index": piece.index, **await self._writers[piece.index].delta(piece)}
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        options = self._body.stream_options
        chunks: list[Json] = [{**self._head, "choices": [choice]}]
        if options.include_usage:
            chunks[0]["usage"] = self._usage() if options.continuous_usage_stats else None
            if self.finished:
                chunks.append({**self._head, "choices": [], "usage": self._usage()})
        if self.finished:
            chunks[-1]["baton"] = self._endings[0].route
        return chunks

    def _note(self, piece: OutputDelta) -> None:
        self._completion_tokens += len(piece.tokens)
        if piece.prompt_logprobs:
            echo = self._echoes[piece.index // self._body.n]
            assert echo
            echo.scores = piece.prompt_logprobs
        if piece.ending:
            self._endings[piece.index // self._body.n] = piece.ending
            self._unfinished -= 1

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(ending.cached_tokens for ending in self._endings.values())},
        }
