"""Writes a stream's events to its client: at once while the client keeps up, and otherwise when it can take them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from starlette.types import Scope, Send

from proxy.processing.events import Delta

Deferred = Callable[[], Awaitable[bytes]]  # an event that is too long to encode while other requests' tokens wait

WRITE_CHUNK = "baton.write_chunk"  # where a request's scope has `Connection.write_chunk`

# What a client may be owed before its answer pauses, on top of what its socket holds.
_REQUEST_BYTES = 256 << 10  # some 1,200 tokens
_CHOICE_BYTES = 16 << 10  # at least, so that a request with many choices is not paused every few steps
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class StreamWriter:
    """The `DeltaSink` of a streamed reply.

    `flush` writes straight to the connection. Where it cannot, a task sends all that is owed by then in one write.
    """

    __slots__ = (
        "_bytes_before_deferred",
        "_caught_up",
        "_deferred",
        "_encode",
        "_is_behind",
        "_limit_bytes",
        "_owed",
        "_send",
        "_tasks",
        "_write_chunk",
        "has_started",
    )

    def __init__(
        self,
        encode: Callable[[Delta], bytes | Deferred],
        num_choices: int,
        scope: Scope,
        send: Send,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.has_started = False
        self._encode = encode
        self._limit_bytes = max(_REQUEST_BYTES, num_choices * _CHOICE_BYTES)
        self._write_chunk: Callable[[bytes], bool] = scope.get(WRITE_CHUNK, lambda data: False)
        self._send = send
        self._tasks = tasks
        self._deferred = deque[tuple[bytes, Deferred]]()  # each with the bytes that come before it
        self._bytes_before_deferred = 0
        self._owed = bytearray()  # it comes after all those
        self._is_behind = True  # the headers are unsent, or a task is sending what is owed
        self._caught_up = asyncio.Event()

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self.has_started = True
        self._note_caught_up()
        self.flush()

    def add(self, delta: Delta) -> None:
        event = self._encode(delta)
        if isinstance(event, bytes):
            self._owed += event
            return
        self._bytes_before_deferred += len(self._owed)
        self._deferred.append((self._take_owed(), event))

    def flush(self) -> bool:
        if self._is_behind:
            return self._bytes_before_deferred + len(self._owed) <= self._limit_bytes
        if not self._deferred and (not self._owed or self._write_chunk(bytes(self._owed))):
            self._owed.clear()
            return True
        self._is_behind = True
        self._caught_up.clear()
        self._tasks.create_task(self._catch_up())
        return True

    async def wait_until_caught_up(self) -> None:
        await self._caught_up.wait()

    async def finish(self, last_events: bytes) -> None:
        """End the reply, once the client has caught up."""
        await self._send({"type": "http.response.body", "body": self._take_owed() + last_events})

    async def _catch_up(self) -> None:
        while self._deferred or self._owed:
            await self._send_part(b"")  # which returns once the connection takes more
            if not self._deferred:
                await self._send_part(self._take_owed())
                continue
            before, deferred = self._deferred.popleft()
            self._bytes_before_deferred -= len(before)
            await self._send_part(before + await deferred())
            await asyncio.sleep(0)  # the next may be as long
        self._note_caught_up()

    async def _send_part(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def _take_owed(self) -> bytes:
        owed = bytes(self._owed)
        self._owed.clear()
        return owed

    def _note_caught_up(self) -> None:
        self._is_behind = False
        self._caught_up.set()
