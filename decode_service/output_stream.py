"""The sending end of an output stream: one call from a proxy, which carries the tokens of all its requests here.

A gRPC message costs more than all else that is done for a token, so a step's tokens share one.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

from serving_core.errors import Unavailable
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context

_MESSAGE_BYTES = 1 << 20  # past this, what has piled up waits for the next message
_OPEN_TIMEOUT_S = 10.0


class OutputStream:
    """Takes outputs without ever waiting, and writes all that have piled up as one message."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[int, bytes]]()  # with their tags. It is bounded by its requests' tokens.
        self._has_outputs = asyncio.Event()
        self._has_ended = False

    def put(self, tag: int, output: pb.Output) -> None:
        if not self._has_ended:
            self._waiting.append((tag, output.SerializeToString()))
            self._has_outputs.set()

    async def run(self, context: Context) -> None:
        """Until the proxy closes the stream."""
        try:
            while True:
                await self._has_outputs.wait()
                await context.write(self._take_message())
        finally:
            self._has_ended = True

    def _take_message(self) -> pb.Outputs:
        tags = []
        outputs = []
        size_bytes = 0
        while self._waiting and size_bytes < _MESSAGE_BYTES:
            tag, output = self._waiting.popleft()
            tags.append(tag)
            outputs.append(output)
            size_bytes += len(output)
        if not self._waiting:
            self._has_outputs.clear()
        return pb.Outputs(tags=tags, outputs=outputs)


class OutputStreams:
    """The output streams that proxies have open on this worker, by id."""

    def __init__(self) -> None:
        self._streams: dict[str, OutputStream] = {}
        self._one_has_opened = asyncio.Event()

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._streams

    @contextlib.contextmanager
    def open(self, stream_id: str) -> Iterator[OutputStream]:
        stream = OutputStream()
        self._streams[stream_id] = stream
        self._one_has_opened.set()
        try:
            yield stream
        finally:
            del self._streams[stream_id]

    async def get(self, stream_id: str) -> OutputStream:
        """A proxy sends its first request right behind the call that opens the stream, and it may arrive first."""
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_S):
                while stream_id not in self._streams:
                    self._one_has_opened.clear()
                    await self._one_has_opened.wait()
        except TimeoutError:
            raise Unavailable("the request's output stream is not open") from None
        return self._streams[stream_id]
