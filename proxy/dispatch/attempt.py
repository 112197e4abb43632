"""One worker's part of an answer: a single `Generate` call.

Its outputs are read as they come, however slow the client is. If too many wait, the leg is *paused*: its call is
cancelled, which frees the worker. The client gets what had come, and another leg then goes on from there.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from proxy.dispatch.output_queue import OutputQueue, limit_for
from proxy.errors import ApiError
from proxy.processing.output_processor import OutputDelta, OutputProcessor
from proxy.processing.request import GenerationRequest
from proxy.routing.decision import RouteDecision
from proxy.routing.workers import Cluster
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import pairing_with, unavailable_error

_ABANDON_S = 5.0


class Attempt:
    def __init__(
        self, cluster: Cluster, order: GenerationRequest, job: pb.EngineRequest, booking: RouteDecision
    ) -> None:
        self.booking = booking
        self.accepted = self.migrate = self.paused = False
        self.queued = False  # the worker has accepted it, and not yet started on it
        self.tokens = 0  # read so far
        self._cluster, self._pairing = cluster, pairing_with(booking.decode, order.model.info)
        self._decode = cluster.peer(booking.decode)
        self._message = pb.GenerateRequest(pairing=self._pairing, engine_request=job)
        for field, worker in ((self._message.prefill, booking.prefill), (self._message.source, booking.source)):
            if worker:
                field.CopyFrom(cluster.peer(worker))
        self._call: Any = None
        self._inbox_bytes = limit_for(job, len(order.prompts) * order.n)
        self._inbox = OutputQueue(self._inbox_bytes, self._pause)
        self._ended = self._lost = self._reads_inbox = False

    def end(self) -> None:
        """At shutdown."""
        self._ended = True
        self._inbox.close()
        if self._call:
            self._call.cancel()

    def lose(self, worker_id: str) -> None:
        """That worker has fallen silent, though its connection may still answer pings."""
        if self.paused:
            return
        if worker_id == self._decode.id or (worker_id == self.booking.prefill and not self.tokens):
            self._lost = True
            self.end()

    async def run(self, choices: OutputProcessor) -> AsyncGenerator[OutputDelta | None, None]:
        """None when the worker accepts. It ends with its choices, when a draining worker hands them back, or paused."""
        stub = stubs.DecodeStub(self._cluster.channels.to(self._decode.id, self._decode.address))
        on_leaving = contextlib.ExitStack()
        how, request_id = self._message.engine_request.sampling, ""
        own = range(how.choice, how.choice + how.choices)
        name = object()
        try:
            on_leaving.enter_context(self._cluster.output_streams.join(stub, self._message, self._inbox))
            self._call = stub.Generate(self._message)
            on_leaving.callback(self._call.cancel)
            while not self._ended and (output := await self._read()) is not grpc.aio.EOF:
                if output.migrate:
                    self.migrate = True
                    return
                if output.admitted:
                    self.queued = False
                    continue
                if not output.tokens:
                    self.accepted = self._reads_inbox = True
                    request_id = output.request_id
                    if not output.on_output_stream:
                        self._inbox = OutputQueue(
                            self._inbox_bytes, self._pause
                        )  # one that a broken trunk does not close
                        on_leaving.callback(asyncio.create_task(self._read_own_stream()).cancel)
                    if self.paused:
                        self._call.cancel()
                    self.queued = output.queued
                    yield None
                    continue
                if self.booking.prefill and not self.tokens and not output.route.prefill_worker:
                    self._cluster.suspects.add(self.booking.prefill)
                self.tokens += len(output.tokens)
                for piece in choices.read(output, self._decode.id, name, time.monotonic()):
                    yield piece
                if not any(map(choices.is_open, own)):
                    return
                while len(own) > 1 and choices.cut_short and not self.paused:
                    choice = pb.AbortChoiceRequest(
                        pairing=self._pairing, request_id=request_id, choice=choices.cut_short.pop()
                    )
                    with contextlib.suppress(grpc.aio.AioRpcError):  # it only saves work, and the stream shows a loss
                        await stub.AbortChoice(choice, timeout=_ABANDON_S)
            if self.paused and not self._ended:
                return
            if not self._ended:
                raise ApiError(500, f"Worker {self._decode.id} ended the answer without a reason.")
        except asyncio.CancelledError:
            if not self._ended:
                raise
        finally:
            on_leaving.close()
        if self._lost:
            raise unavailable_error("silence")
        raise ApiError(503, "The server is shutting down.")

    def _pause(self) -> None:
        self.paused = True
        self._cluster.router.finished(self.booking, time.monotonic())
        if self.accepted:  # else `run` is about to read that it was, and a cancelled call would not tell it
            self._call.cancel()

    async def _read_own_stream(self) -> None:
        """For a request that started before the trunk was open."""
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):  # `_read` meets it again
                while (output := await self._call.read()) is not grpc.aio.EOF:
                    self._inbox.put(output.SerializeToString())
        finally:
            self._inbox.close()

    async def _read(self) -> Any:
        """From the inbox while it has any, so that how the call ends is learnt only after its last token."""
        if self._reads_inbox:
            if arrival := await self._inbox.get():
                return pb.Output.FromString(arrival)
            if self.paused:
                return grpc.aio.EOF
            self._reads_inbox = False
        return await self._call.read()
