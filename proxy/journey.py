"""A request's journey: to the workers, and back as pieces of text. Streamed and whole replies both read it."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from proxy.choices import Choices, Piece
from proxy.cluster import Cluster
from proxy.errors import ApiError
from proxy.intake import Order
from proxy.merging import merged
from proxy.router import Booking, Router
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.rpc import pairing_with

_ATTEMPTS = 3  # so that a request that kills its worker cannot go round them all
_ABANDON_S = 5.0
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,
)
_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


class Journeys:
    def __init__(self, cluster: Cluster, router: Router) -> None:
        self.in_flight = 0
        self._cluster, self._router, self._rng = cluster, router, random.Random()
        self._calls: set[Any] = set()

    def end_all(self) -> None:
        """At shutdown: every journey under way ends in an error, which its client is told."""
        while self._calls:
            self._calls.pop().cancel()

    async def travel(self, order: Order) -> AsyncGenerator[Piece, None]:
        """An empty piece once workers have accepted every prompt, then one for each token. Closing it cancels all."""
        journeys = [self._travel(order, ticket) for ticket in range(len(order.tickets))]
        self.in_flight += 1
        try:
            async with contextlib.aclosing(journeys[0] if len(journeys) == 1 else merged(journeys)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            self.in_flight -= 1

    async def _travel(self, order: Order, ticket: int) -> AsyncGenerator[Piece, None]:
        """A decode worker that is lost or full before its first token is replaced. Other failures raise `ApiError`."""
        accepted, answering, tried = False, False, set[str]()
        failure = ApiError(503, "No worker that can take this request is ready. See /cluster.")
        while len(tried) < _ATTEMPTS and (booking := self._dispatch(order, ticket, tried)):
            try:
                async with contextlib.aclosing(self._attempt(order, ticket, booking)) as pieces:
                    async for piece in pieces:
                        if piece or not accepted:
                            accepted, answering = True, piece is not None
                            yield piece or Piece()
                return
            except grpc.aio.AioRpcError as error:
                failure = self._failure(error, order, booking.decode)
                if answering or failure.status not in (429, 503):
                    break
                tried.add(booking.decode)
            finally:
                self._router.finished(booking)
        raise failure

    def _dispatch(self, order: Order, ticket: int, tried: set[str]) -> Booking | None:
        job, keys = order.tickets[ticket].job, order.tickets[ticket].keys
        candidates = [worker for worker in self._cluster.candidates(order.model, job, keys) if worker.id not in tried]
        return self._router.dispatch(len(job.prompt), candidates, self._rng, job.sampling.choices)

    def _failure(self, error: grpc.aio.AioRpcError, order: Order, worker: str) -> ApiError:
        if error.code() in _LOST:
            self._cluster.report_failure(worker)
            return ApiError(503, f"Worker {worker} was lost ({error.details()}). Try again.")
        status = _STATUS.get(error.code(), 500)
        param = order.constraint.param if order.constraint and status == 400 else None  # all else was checked here
        return ApiError(status, f"Worker {worker}: {error.details()}", param)

    async def _attempt(self, order: Order, ticket: int, booking: Booking) -> AsyncGenerator[Piece | None, None]:
        """None when the worker accepts."""
        workers, pairing = self._cluster.mirror.workers, pairing_with(booking.decode, order.model.info)
        message = pb.GenerateRequest(pairing=pairing, job=order.tickets[ticket].job)
        if booking.prefill:
            message.prefill.CopyFrom(pb.Peer(id=booking.prefill, address=workers[booking.prefill].info.address))
        stub = stubs.DecodeStub(self._cluster.channels.to(booking.decode, workers[booking.decode].info.address))
        self._calls.add(call := stub.Generate(message))
        choices, request_id = Choices(order, ticket, booking.decode), ""
        try:
            while (output := await call.read()) is not grpc.aio.EOF:
                if not output.tokens:
                    request_id = output.request_id
                    yield None
                    continue
                self._router.prefilled(booking)
                for piece in choices.read(output):
                    yield piece
                if choices.finished:
                    return
                while choices.cut_short:
                    choice = pb.AbandonRequest(pairing=pairing, request_id=request_id, choice=choices.cut_short.pop())
                    with contextlib.suppress(grpc.aio.AioRpcError):  # it only saves work, and the stream shows a loss
                        await stub.Abandon(choice, timeout=_ABANDON_S)
            raise ApiError(500, f"Worker {booking.decode} ended the answer without a reason.")
        except asyncio.CancelledError:
            if call in self._calls:
                raise
            raise ApiError(503, "The server is shutting down.") from None
        finally:
            self._calls.discard(call)
            call.cancel()
