"""The sending end of a *trunk*: one stream to a proxy, with the tokens of all its requests.

A gRPC message costs more than all else that is done for a token, so a step's tokens share one.
"""

import asyncio
from collections import deque

from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context

_MESSAGE_BYTES = 1 << 20  # past this, what has piled up waits for the next message


class OutputStream:
    def __init__(self) -> None:
        self._waiting = deque[tuple[int, bytes]]()  # bounded by its requests' tokens
        self._filled, self._ended = asyncio.Event(), False

    def put(self, tag: int, output: pb.Output | None) -> None:
        """None: that request has no more here."""
        if not self._ended:
            self._waiting.append((tag, b"" if output is None else output.SerializeToString()))
            self._filled.set()

    async def run(self, context: Context) -> None:
        """Until the proxy closes the stream."""
        try:
            while await self._filled.wait():
                tags, outputs, size_bytes = [], [], 0
                while self._waiting and size_bytes < _MESSAGE_BYTES:
                    tag, output = self._waiting.popleft()
                    tags.append(tag)
                    outputs.append(output)
                    size_bytes += len(output)
                if not self._waiting:
                    self._filled.clear()
                await context.write(pb.Outputs(tags=tags, outputs=outputs))
        finally:
            self._ended = True
