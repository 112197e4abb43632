"""The receiving end of each worker's output stream, which carries the tokens of all this proxy's requests there.

The sending end is decode_service/output_stream.py. A stream is open for as long as it has any request.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

import grpc

from proxy.dispatch.endings import WorkerLost
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs


class Subscriber(Protocol):
    """Takes one `Generate` call's part of each message. It must not wait or raise, as the others' parts come next."""

    def on_plain_tokens(self, token_ids: Sequence[int], now: float) -> None: ...

    def on_output(self, serialized: bytes, now: float) -> None: ...

    def on_stream_lost(self, ending: WorkerLost) -> None: ...


class _OutputStream:
    """One `StreamOutputs` call. It is read without pause, so that no slow client holds up another."""

    def __init__(self, stub: stubs.DecodeStub, worker_id: str) -> None:
        self.id = secrets.token_hex(16)
        self.subscribers: dict[int, Subscriber] = {}  # by tag
        self._worker_id = worker_id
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
        """A request's plain tokens are given to it together, so that its client gets them in one write."""
        plain_tokens = defaultdict[int, list[int]](list)
        for tag, token_id in zip(message.token_tags[:], message.token_ids[:], strict=True):
            plain_tokens[tag].append(token_id)
        for tag, token_ids in plain_tokens.items():
            subscriber = self.subscribers.get(tag)
            if subscriber is not None:
                subscriber.on_plain_tokens(token_ids, now)
        for tag, output in zip(message.tags[:], message.outputs[:], strict=True):
            subscriber = self.subscribers.get(tag)
            if subscriber is not None:
                subscriber.on_output(output, now)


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
