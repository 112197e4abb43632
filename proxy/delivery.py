"""Writes a journey to the HTTP client, streamed or whole, and ends it the moment the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.choices import Piece
from proxy.errors import ApiError
from proxy.replies import Reply

_LONG = 256  # tokens; writing more would hold up the event loop
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers())


class Delivery(Response):
    """Its status is not known when it is made: the 200 waits until a worker has accepted the request."""

    def __init__(self, pieces: AsyncGenerator[Piece, None], reply: Reply, *, stream: bool) -> None:
        super().__init__()
        self._pieces, self._reply, self._stream = pieces, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            writer.cancel()

        with contextlib.suppress(asyncio.CancelledError):  # at shutdown, where uvicorn would log it as a crash
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(self._write(scope, receive, send))
                watcher = tasks.create_task(watch_client())
                writer.add_done_callback(lambda _: watcher.cancel())

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._pieces):
                await anext(self._pieces)
                if self._stream:
                    await self._write_events(send)
                    return
                pieces = [piece async for piece in self._pieces]
            if len(pieces) + sum(len(piece.prompt_scores) for piece in pieces) > _LONG:
                response = await asyncio.to_thread(lambda: json_response(self._reply.whole(pieces)))
            else:
                response = json_response(self._reply.whole(pieces))
        except ApiError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _write_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = b""
        try:
            async for piece in self._pieces:
                is_long = len(piece.prompt_scores) > _LONG
                events = await asyncio.to_thread(self._events, piece) if is_long else self._events(piece)
                if not self._reply.finished:  # the last events wait until the request is off the books
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except ApiError as error:
            events = _event(error.body())
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})

    def _events(self, piece: Piece) -> bytes:
        return b"".join(map(_event, self._reply.chunks(piece)))


def _event(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"
