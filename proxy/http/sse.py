"""Writes a journey to the HTTP client, streamed or whole, and ends it the moment the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import Any, TypeVar

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.openai.responses import ResponseBuilder
from proxy.errors import ApiError
from proxy.processing.output_processor import OutputDelta

Result = TypeVar("Result")

_CHUNK_BYTES = 1 << 20  # a whole reply that is longer goes in chunks
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers())


class GenerationResponse(Response):
    """Its status is not known when it is made: the 200 waits until a worker has accepted the request."""

    def __init__(self, pieces: AsyncGenerator[OutputDelta, None], reply: ResponseBuilder, *, stream: bool) -> None:
        super().__init__()
        self._pieces, self._reply, self._stream = pieces, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            await _hang_up(receive)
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
                async for piece in self._pieces:
                    self._reply.keep(piece)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
            return
        await self._write_whole(send)

    async def _write_whole(self, send: Send) -> None:
        """A long body is written only as fast as the client takes it, so its length is not known beforehand."""
        headers = [(b"content-type", b"application/json")]
        started = False
        body = bytearray()
        async for part in self._reply.whole():
            body += part
            if len(body) > _CHUNK_BYTES:
                if not started:
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    started = True
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
        if not started:
            headers.append((b"content-length", b"%d" % len(body)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": bytes(body)})

    async def _write_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = b""
        try:
            async for piece in self._pieces:
                events = b"".join(map(_event, await self._reply.chunks(piece)))
                if not self._reply.finished:  # the last events wait until the request is off the books
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                if piece.prompt_logprobs:
                    await asyncio.sleep(0)  # the other choices' first events are as long, and follow at once
        except ApiError as error:
            events = _event(error.body())
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


async def unless_hung_up(receive: Receive, work: Awaitable[Result]) -> Result:
    """Wait for `work`, and cancel it if the client hangs up first. The request's body must have been read."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(_hang_up(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ApiError(499, "The client hung up.")
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"
