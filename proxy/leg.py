"""One worker's part of an answer: a single `Generate` call."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from proxy.choices import Choices, Piece
from proxy.cluster import Cluster
from proxy.errors import ApiError
from proxy.intake import Order
from proxy.router import Booking
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.rpc import pairing_with

_ABANDON_S = 5.0


class Leg:
    def __init__(self, cluster: Cluster, order: Order, job: pb.Job, booking: Booking) -> None:
        self.booking = booking
        self.accepted = self.handed_back = False
        self.tokens = 0  # read so far
        self._cluster, self._pairing = cluster, pairing_with(booking.decode, order.model.info)
        self._decode = cluster.peer(booking.decode)
        self._message = pb.GenerateRequest(pairing=self._pairing, job=job)
        for field, worker in ((self._message.prefill, booking.prefill), (self._message.source, booking.source)):
            if worker:
                field.CopyFrom(cluster.peer(worker))
        self._call: Any = None
        self._ended = self._lost = False

    def end(self) -> None:
        """At shutdown."""
        self._ended = True
        if self._call:
            self._call.cancel()

    def lose(self, worker_id: str) -> None:
        """That worker has fallen silent, though its connection may still answer pings."""
        if worker_id == self._decode.id or (worker_id == self.booking.prefill and not self.tokens):
            self._lost = True
            self.end()

    async def run(self, choices: Choices) -> AsyncGenerator[Piece | None, None]:
        """None when the worker accepts. It ends with its choices, or when a draining worker hands them back."""
        stub = stubs.DecodeStub(self._cluster.channels.to(self._decode.id, self._decode.address))
        call = self._call = stub.Generate(self._message)
        how, request_id = self._message.job.sampling, ""
        own = range(how.choice, how.choice + how.choices)
        try:
            while not self._ended and (output := await call.read()) is not grpc.aio.EOF:
                if output.handed_back:
                    self.handed_back = True
                    return
                if not output.tokens:
                    self.accepted, request_id = True, output.request_id
                    yield None
                    continue
                if self.booking.prefill and not self.tokens and not output.route.prefill_worker:
                    self._cluster.suspects.add(self.booking.prefill)
                self.tokens += len(output.tokens)
                for piece in choices.read(output, self._decode.id, self, time.monotonic()):
                    yield piece
                if not any(map(choices.is_open, own)):
                    return
                while len(own) > 1 and choices.cut_short:
                    choice = pb.AbandonRequest(
                        pairing=self._pairing, request_id=request_id, choice=choices.cut_short.pop()
                    )
                    with contextlib.suppress(grpc.aio.AioRpcError):  # it only saves work, and the stream shows a loss
                        await stub.Abandon(choice, timeout=_ABANDON_S)
            if not self._ended:
                raise ApiError(500, f"Worker {self._decode.id} ended the answer without a reason.")
        except asyncio.CancelledError:
            if not self._ended:
                raise
        finally:
            call.cancel()
        if self._lost:
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata(), "silence")
        raise ApiError(503, "The server is shutting down.")
