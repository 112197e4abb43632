"""A worker's outputs for one call, from their arrival until the client is ready for them."""

import asyncio
from collections import deque
from collections.abc import Callable

import grpc

from serving_core.rpc import baton_pb2 as pb

_REQUEST_BYTES = 128 << 10  # some 2,500 tokens, on top of what the client's socket holds
_CHOICE_BYTES = 8 << 10  # at least, so that a request with many choices is not paused every few steps
_OVERHEAD_BYTES = 48  # of keeping one output
_LOGPROB_BYTES = 16  # at most, with its token


def limit_for(job: pb.EngineRequest, answers: int) -> int:
    """The bytes that may wait for a job, whose request has so many answers in all. A prompt's logprobs come on top."""
    how = job.sampling
    limit_bytes = how.choices * max(_CHOICE_BYTES, _REQUEST_BYTES // answers)
    if how.HasField("prompt_logprobs"):
        limit_bytes += len(job.prompt) * (how.prompt_logprobs + 2) * _LOGPROB_BYTES
    return limit_bytes


class OutputQueue:
    """A queue that never makes its sender wait. Once it is over its limit, it takes no more and calls `on_full`."""

    def __init__(self, limit_bytes: int, on_full: Callable[[], None]) -> None:
        self._limit_bytes = limit_bytes
        self._on_full = on_full
        self._outputs = deque[bytes]()
        self._changed = asyncio.Event()
        self._failure: grpc.aio.AioRpcError | None = None
        self._waiting_bytes = 0
        self._closed = False

    def put(self, output: bytes) -> None:
        """A serialised output, or b"" after the last."""
        if self._closed:
            return
        if not output:
            self.close()
            return
        self._outputs.append(output)
        self._changed.set()
        self._waiting_bytes += len(output) + _OVERHEAD_BYTES
        if self._waiting_bytes > self._limit_bytes:
            self.close()
            self._on_full()

    def close(self, failure: grpc.aio.AioRpcError | None = None) -> None:
        if not self._closed:
            self._closed = True
            self._failure = failure
            self._changed.set()

    async def get(self) -> bytes:
        """The next output, or b"" after the last. If it was closed with a failure, that is raised instead."""
        while not self._outputs:
            if self._failure:
                raise self._failure
            if self._closed:
                return b""
            self._changed.clear()
            await self._changed.wait()
        output = self._outputs.popleft()
        self._waiting_bytes -= len(output) + _OVERHEAD_BYTES
        return output
