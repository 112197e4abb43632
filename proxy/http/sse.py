"""Writes a request's events to the HTTP client, streamed or whole, and cancels it the moment the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from typing import Any, Protocol, TypeVar

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.errors import ApiError
from proxy.processing.events import Delta, Event, Finished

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


class ResponseEncoder(Protocol):
    """Turns one request's events into the bytes of its API. A stream uses the first two methods, a body the others."""

    async def encode_event(self, event: Event) -> bytes: ...

    def encode_error(self, error: ApiError) -> bytes: ...

    def collect(self, event: Event) -> None: ...

    def encode_whole(self) -> AsyncIterator[bytes]: ...


class GenerationResponse(Response):
    """A response whose status is not known when it is made: the 200 waits until workers have accepted the request."""

    def __init__(self, events: AsyncGenerator[Event, None], encoder: ResponseEncoder, *, stream: bool) -> None:
        super().__init__()
        self._events = events
        self._encoder = encoder
        self._stream = stream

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
            async with contextlib.aclosing(self._events):
                if self._stream:
                    await self._write_stream(send)
                else:
                    await self._write_whole(send)
        except ApiError as error:  # nothing has been sent yet
            await error_response(error)(scope, receive, send)

    async def _write_stream(self, send: Send) -> None:
        accepted = await anext(self._events)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        opening = await self._encoder.encode_event(accepted)
        if opening:
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        try:
            async for event in self._events:
                data = await self._encoder.encode_event(event)
                if isinstance(event, Delta):
                    if data:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                    if event.prompt_logprobs:
                        await asyncio.sleep(0)  # the other choices' first deltas are as long, and follow at once
                elif isinstance(event, Finished):
                    await send({"type": "http.response.body", "body": data})
        except ApiError as error:
            await send({"type": "http.response.body", "body": self._encoder.encode_error(error)})

    async def _write_whole(self, send: Send) -> None:
        """A long body is written only as fast as the client takes it, so its length is not known beforehand."""
        async for event in self._events:
            self._encoder.collect(event)

        headers = [(b"content-type", b"application/json")]
        started = False
        body = bytearray()
        async for part in self._encoder.encode_whole():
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
