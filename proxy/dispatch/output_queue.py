"""A worker's outputs for one attempt, from their arrival until the client is ready for them."""

import asyncio
from collections import deque
from collections.abc import Callable

from proxy.dispatch.endings import Paused
from serving_core.rpc import baton_pb2 as pb

_REQUEST_BYTES = 128 << 10  # some 2,500 tokens, on top of what the client's socket holds
_CHOICE_BYTES = 8 << 10  # at least, so that a request with many choices is not paused every few steps
_OVERHEAD_BYTES = 48  # of keeping one output
_LOGPROB_BYTES = 16  # at most, with its token


def queue_limit_bytes(engine_request: pb.EngineRequest, all_choices: int) -> int:
    """What may wait for one attempt, whose request has so many choices in all. A prompt's logprobs come on top."""
    sampling = engine_request.sampling
    limit_bytes = sampling.choices * max(_CHOICE_BYTES, _REQUEST_BYTES // all_choices)
    if sampling.HasField("prompt_logprobs"):
        limit_bytes += len(engine_request.prompt) * (sampling.prompt_logprobs + 2) * _LOGPROB_BYTES
    return limit_bytes


class OutputQueue:
    """A queue that never makes its sender wait. Once over its limit, it closes with `Paused` and calls `on_full`."""

    def __init__(self, limit_bytes: int, on_full: Callable[[], None]) -> None:
        self._limit_bytes = limit_bytes
        self._on_full = on_full
        self._outputs = deque[bytes]()  # serialised, which takes far less memory
        self._size_bytes = 0
        self._changed = asyncio.Event()
        self._ending: Exception | None = None

    def put(self, output: bytes) -> None:
        if self._ending:
            return
        self._outputs.append(output)
        self._changed.set()
        self._size_bytes += len(output) + _OVERHEAD_BYTES
        if self._size_bytes > self._limit_bytes:
            self.close(Paused())
            self._on_full()

    def close(self, ending: Exception) -> None:
        """Take no more. `get` raises `ending` after the last output, unless the queue was closed before."""
        if not self._ending:
            self._ending = ending
            self._changed.set()

    def abort(self, ending: Exception) -> None:
        """Drop what is waiting, so that `get` raises `ending` at once."""
        self._outputs.clear()
        self._ending = ending
        self._changed.set()

    async def get(self) -> pb.Output:
        while not self._outputs:
            if self._ending:
                raise self._ending
            self._changed.clear()
            await self._changed.wait()
        output = self._outputs.popleft()
        self._size_bytes -= len(output) + _OVERHEAD_BYTES
        return pb.Output.FromString(output)
