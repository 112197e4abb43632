"""The receiving end of each worker's output stream, which carries the tokens of all this proxy's requests there.

The sending end is decode_service/output_stream.py. A stream is open for as long as it has any request.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Protocol

import grpc

from proxy.dispatch.endings import WorkerLost
from proxy.monitoring.cpu_share import CpuShare
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs

# An event loop that uses this share of a core is falling behind. Writes are half of its work, so it then makes fewer.
_SATURATED = 0.9
_SATURATION_CHECK_S = 0.1
_SATURATED_WRITE_PERIOD_S = 0.05


class Subscriber(Protocol):
    """Takes one `Generate` call's part of each message. It must not wait or raise, as the others' parts come next."""

    def on_plain_tokens(self, token_ids: list[int], now: float) -> None: ...

    def on_output(self, serialized: bytes, now: float) -> None: ...

    def flush(self) -> None:
        """Pass on what has come so far."""

    def on_stream_lost(self, ending: WorkerLost) -> None: ...


class _OutputStream:
    """One `StreamOutputs` call. It is read without pause, so that no slow client holds up another."""

    def __init__(self, stub: stubs.DecodeStub, worker_id: str) -> None:
        self.id = secrets.token_hex(16)
        self.subscribers: dict[int, Subscriber] = {}  # by tag
        self._worker_id = worker_id
        self._unflushed: set[int] = set()  # tags that wait for `_flush_late`
        self._loop_cpu = CpuShare()
        self._loop_checked_at = time.monotonic()
        self._loop_is_saturated = False
        self._call = stub.StreamOutputs(pb.StreamOutputsRequest(worker_id=worker_id, output_stream=self.id))
        self._reader = asyncio.create_task(self._read())

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    def close(self) -> None:
        self._call.cancel()
        self._reader.cancel()

    async def _read(self) -> None:
        reason = "its stream of tokens has ended"
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                self._deliver(message, time.monotonic())
        except grpc.aio.AioRpcError as error:
            reason = error.details() or ""
        finally:
            for subscriber in list(self.subscribers.values()):
                subscriber.on_stream_lost(WorkerLost(self._worker_id, reason))

    def _deliver(self, message: pb.Outputs, now: float) -> None:
        """Each client gets its part in one write. The writes come last, as a system call empties the CPU's caches."""
        with_tokens = self._deliver_plain_tokens(message, now)
        with_outputs = self._deliver_outputs(message, now)
        if self._is_behind(now):
            self._flush_later(with_tokens)
            to_flush = with_outputs  # a first or a last token does not wait
        else:
            to_flush = with_tokens | with_outputs
        for subscriber in to_flush.values():
            subscriber.flush()

    def _deliver_plain_tokens(self, message: pb.Outputs, now: float) -> dict[int, Subscriber]:
        plain_tokens = defaultdict[int, list[int]](list)
        for tag, token_id in zip(message.token_tags[:], message.token_ids[:], strict=True):
            plain_tokens[tag].append(token_id)
        served = {}
        for tag, token_ids in plain_tokens.items():
            subscriber = self.subscribers.get(tag)
            if subscriber is not None:
                served[tag] = subscriber
                subscriber.on_plain_tokens(token_ids, now)
        return served

    def _deliver_outputs(self, message: pb.Outputs, now: float) -> dict[int, Subscriber]:
        served = {}
        for tag, output in zip(message.tags[:], message.outputs[:], strict=True):
            subscriber = self.subscribers.get(tag)
            if subscriber is not None:
                served[tag] = subscriber
                subscriber.on_output(output, now)
        return served

    def _is_behind(self, now: float) -> bool:
        if now - self._loop_checked_at >= _SATURATION_CHECK_S:
            self._loop_checked_at = now
            self._loop_is_saturated = self._loop_cpu.take() >= _SATURATED
        return self._loop_is_saturated

    def _flush_later(self, tags: Collection[int]) -> None:
        if tags and not self._unflushed:
            asyncio.get_running_loop().call_later(_SATURATED_WRITE_PERIOD_S, self._flush_late)
        self._unflushed.update(tags)

    def _flush_late(self) -> None:
        while self._unflushed:
            subscriber = self.subscribers.get(self._unflushed.pop())
            if subscriber is not None:
                subscriber.flush()


class OutputStreams:
    """This proxy's open output streams, one for each worker that has any of its requests."""

    def __init__(self) -> None:
        self._streams: dict[str, _OutputStream] = {}  # by worker
        self._tags = itertools.count()

    @contextlib.contextmanager
    def subscribe(self, stub: stubs.DecodeStub, worker_id: str, subscriber: Subscriber) -> Iterator[tuple[str, int]]:
        """Gives a stream's id and a tag, for a `GenerateRequest`. That call's outputs then go to `subscriber`."""
        stream = self._streams.get(worker_id)
        if stream is None or stream.has_ended:
            stream = _OutputStream(stub, worker_id)
            self._streams[worker_id] = stream
        tag = next(self._tags)
        stream.subscribers[tag] = subscriber
        try:
            yield stream.id, tag
        finally:
            del stream.subscribers[tag]
            if not stream.subscribers:
                stream.close()
                if self._streams.get(worker_id) is stream:
                    del self._streams[worker_id]
