"""Turns a request's events into a reply in OpenAI's shapes: the bytes of a stream, or of one body.

All of it is written on the event loop. What is long is written in slices, between which other requests are served.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence

import orjson

from proxy.api.openai.choice_writers import ChatWriter, CollectedChoice, CompletionWriter, Echo
from proxy.api.openai.protocol import Chat, Completion
from proxy.errors import ApiError
from proxy.processing.events import Delta, Event, Finished, RouteInfo
from proxy.processing.inputs import Json
from proxy.processing.request import GenerationRequest

_DONE = b"data: [DONE]\n\n"


class ResponseBuilder:
    """The `ResponseEncoder` (http/sse.py) of completions and chats."""

    def __init__(self, body: Completion | Chat, request: GenerationRequest, request_id: str = "") -> None:
        self._body = body
        self._head = _head(body, request, request_id)
        self._num_open = len(request.prompts) * body.n
        self._echoes: list[Echo | None] = []  # by prompt
        self._writers: Sequence[ChatWriter | CompletionWriter]  # by choice
        if isinstance(body, Chat):
            with_logprobs = bool(body.logprobs)
            self._writers = [ChatWriter(request, body) for _ in range(self._num_open)]
        else:
            with_logprobs = body.logprobs is not None
            tokenizer = request.model.tokenizer
            self._echoes = [Echo(tokenizer, prompt, body.n) if body.echo else None for prompt in request.prompts]
            self._writers = [CompletionWriter(request, body, echo) for echo in self._echoes for _ in range(body.n)]
        self._collected = [] if body.stream else [CollectedChoice(with_logprobs=with_logprobs) for _ in self._writers]
        self._prompt_tokens = sum(len(prompt.engine_request.prompt) for prompt in request.prompts)
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # by prompt
        self._last_chunk: Json = {}
        self._route: RouteInfo | None = None

    async def encode_event(self, event: Event) -> bytes:
        """The stream's bytes for one event. The last token's chunk waits for `Finished`, as it may tell the route."""
        if isinstance(event, Delta):
            chunk = await self._chunk(event)
            if self._num_open:
                return _server_sent(chunk)
            self._last_chunk = chunk
        elif isinstance(event, Finished):
            return self._end_of_stream(event.route)
        return b""

    def encode_error(self, error: ApiError) -> bytes:
        """The end of a stream that has failed after its 200."""
        return _server_sent(error.body()) + _DONE

    def collect(self, event: Event) -> None:
        """Keep an event for `encode_whole`."""
        if isinstance(event, Delta):
            self._count(event)
            self._collected[event.choice].add(event)
        elif isinstance(event, Finished):
            self._route = event.route

    async def encode_whole(self) -> AsyncIterator[bytes]:
        """The body in parts. A choice is written only when its part is asked for."""
        yield orjson.dumps(self._head).removesuffix(b"}") + b',"choices":['
        for index, collected in enumerate(self._collected):
            if index:
                yield b","
                await asyncio.sleep(0)
            choice = {"index": index, **await self._writers[index].whole(collected)}
            if self._body.return_token_ids:
                choice["token_ids"] = collected.token_ids.tolist()
            yield orjson.dumps(choice)
        yield b"]," + orjson.dumps({"usage": self._usage(), "baton": self._route}).removeprefix(b"{")

    async def _chunk(self, delta: Delta) -> Json:
        self._count(delta)
        choice = {"index": delta.choice, **await self._writers[delta.choice].delta(delta)}
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        chunk: Json = {**self._head, "choices": [choice]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _end_of_stream(self, route: RouteInfo) -> bytes:
        chunks = [self._last_chunk]
        if self._body.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": self._usage()})
        chunks[-1]["baton"] = route
        return b"".join(map(_server_sent, chunks)) + _DONE

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        if delta.prompt_logprobs:
            echo = self._echoes[delta.choice // self._body.n]
            assert echo
            echo.prompt_logprobs = delta.prompt_logprobs
        if delta.finish:
            self._cached_tokens[delta.choice // self._body.n] = delta.finish.cached_tokens
            self._num_open -= 1

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }


def _head(body: Completion | Chat, request: GenerationRequest, request_id: str) -> Json:
    """The fields that every chunk repeats."""
    if isinstance(body, Chat):
        id_prefix = "chatcmpl"
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        kind = "text_completion"
    return {
        "id": f"{id_prefix}-{request_id or uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": body.model or request.model.names[0],
    }


def _server_sent(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"
