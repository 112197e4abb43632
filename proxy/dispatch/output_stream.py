"""The receiving end of each worker's trunk (decode_service/output_stream.py). It is open while it has any request."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Iterator

import grpc

from proxy.dispatch.output_queue import OutputQueue
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import unavailable_error


class _Trunk:
    def __init__(self, stub: stubs.DecodeStub, worker_id: str) -> None:
        self.id, self.inboxes = secrets.token_hex(16), dict[int, OutputQueue]()
        self._call = stub.StreamOutputs(pb.StreamOutputsRequest(worker_id=worker_id, output_stream=self.id))
        self.reading = asyncio.create_task(self._read())

    def close(self) -> None:
        self._call.cancel()
        self.reading.cancel()

    async def _read(self) -> None:
        failure = unavailable_error("its stream of tokens has ended")
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                for tag, output in zip(message.tags, message.outputs, strict=True):
                    if (inbox := self.inboxes.get(tag)) is not None:
                        inbox.put(output)
        except grpc.aio.AioRpcError as error:
            failure = unavailable_error(error.details() or "")
        finally:
            for inbox in self.inboxes.values():
                inbox.close(failure)


class OutputStreams:
    def __init__(self) -> None:
        self._open: dict[str, _Trunk] = {}
        self._tags = itertools.count()

    @contextlib.contextmanager
    def join(self, stub: stubs.DecodeStub, message: pb.GenerateRequest, inbox: OutputQueue) -> Iterator[None]:
        """Offer the trunk in `message`. The worker's first output tells whether it takes it."""
        worker_id = message.pairing.worker_id
        if (output_stream := self._open.get(worker_id)) is None or output_stream.reading.done():
            output_stream = self._open[worker_id] = _Trunk(stub, worker_id)
        message.output_stream, message.tag = output_stream.id, next(self._tags)
        output_stream.inboxes[message.tag] = inbox
        try:
            yield
        finally:
            del output_stream.inboxes[message.tag]
            if not output_stream.inboxes:
                output_stream.close()
                if self._open.get(worker_id) is output_stream:
                    del self._open[worker_id]
