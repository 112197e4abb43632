"""The receiving end of each worker's output stream, which carries the tokens of all this proxy's requests there.

The sending end is decode_service/output_stream.py. A stream is open for as long as it has any request.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Iterator

import grpc

from proxy.dispatch.endings import WorkerLost
from proxy.dispatch.output_queue import OutputQueue
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs


class _OutputStream:
    """One `StreamOutputs` call. It is read without pause, so that no slow client holds up another."""

    def __init__(self, stub: stubs.DecodeStub, worker_id: str) -> None:
        self.id = secrets.token_hex(16)
        self.queues: dict[int, OutputQueue] = {}  # by tag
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
                for tag, token_id in zip(message.token_tags, message.token_ids, strict=True):
                    queue = self.queues.get(tag)
                    if queue is not None:
                        queue.put(pb.Output(tokens=[pb.Token(id=token_id)]).SerializeToString())
                for tag, output in zip(message.tags, message.outputs, strict=True):
                    queue = self.queues.get(tag)
                    if queue is not None:
                        queue.put(output)
        except grpc.aio.AioRpcError as error:
            reason = error.details() or ""
        finally:
            for queue in self.queues.values():
                queue.close(WorkerLost(self._worker_id, reason))


class OutputStreams:
    """This proxy's open output streams, one for each worker that has any of its requests."""

    def __init__(self) -> None:
        self._streams: dict[str, _OutputStream] = {}  # by worker
        self._tags = itertools.count()

    @contextlib.contextmanager
    def subscribe(self, stub: stubs.DecodeStub, worker_id: str, queue: OutputQueue) -> Iterator[tuple[str, int]]:
        """Gives a stream's id and a tag, for a `GenerateRequest`. That call's outputs then arrive in `queue`."""
        stream = self._streams.get(worker_id)
        if stream is None or stream.has_ended:
            stream = _OutputStream(stub, worker_id)
            self._streams[worker_id] = stream
        tag = next(self._tags)
        stream.queues[tag] = queue
        try:
            yield stream.id, tag
        finally:
            del stream.queues[tag]
            if not stream.queues:
                stream.close()
                if self._streams.get(worker_id) is stream:
                    del self._streams[worker_id]
