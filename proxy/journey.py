"""A request's journey: to the workers, and back as pieces of text. Streamed and whole replies both read it."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from proxy.cluster import Cluster
from proxy.errors import ApiError
from proxy.intake import Order
from proxy.router import Booking, Router
from proxy.text_stream import TextStream
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.rpc import pairing_with

_ATTEMPTS = 3  # so that a request that kills its worker cannot go round them all
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.CANCELLED)
_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


@dataclass(frozen=True)
class Ending:
    finish_reason: str
    completion_tokens: int
    cached_tokens: int
    route: dict[str, Any]  # the reply's `baton` object


@dataclass(frozen=True)
class Piece:
    text: str = ""
    tokens: Sequence[pb.Token] = ()
    ending: Ending | None = None  # on the last piece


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
        """An empty piece once a worker has accepted, then one for each token. Closing it cancels the request.

        A decode worker that is lost or full before its first token is replaced. Any other failure is an `ApiError`.
        """
        accepted, answering, tried = False, False, set[str]()
        failure = ApiError(503, "No worker that can take this request is ready. See /cluster.")
        self.in_flight += 1
        try:
            while len(tried) < _ATTEMPTS and (booking := self._dispatch(order, tried)):
                try:
                    async with contextlib.aclosing(self._attempt(order, booking)) as pieces:
                        async for piece in pieces:
                            if piece.tokens or not accepted:
                                accepted, answering = True, bool(piece.tokens)
                                yield piece
                    return
                except grpc.aio.AioRpcError as error:
                    failure = ApiError(_STATUS.get(error.code(), 500), f"Worker {booking.decode}: {error.details()}")
                    if error.code() in _LOST:
                        failure = ApiError(503, f"Worker {booking.decode} was lost ({error.details()}). Try again.")
                        self._cluster.report_failure(booking.decode)
                    if answering or failure.status not in (429, 503):
                        break
                    tried.add(booking.decode)
                finally:
                    self._router.finished(booking)
            raise failure
        finally:
            self.in_flight -= 1

    def _dispatch(self, order: Order, tried: set[str]) -> Booking | None:
        candidates = self._cluster.candidates(order.model, order.job, order.keys)
        return self._router.dispatch(len(order.job.prompt), [c for c in candidates if c.id not in tried], self._rng)

    async def _attempt(self, order: Order, booking: Booking) -> AsyncGenerator[Piece, None]:
        workers = self._cluster.mirror.workers
        message = pb.GenerateRequest(pairing=pairing_with(booking.decode, order.model.info), job=order.job)
        if booking.prefill:
            message.prefill.CopyFrom(pb.Peer(id=booking.prefill, address=workers[booking.prefill].info.address))
        channel = self._cluster.channels.to(booking.decode, workers[booking.decode].info.address)
        call = stubs.DecodeStub(channel).Generate(message)
        self._calls.add(call)
        text = TextStream(order.model.codec.decode, order.job.prompt, order.body.stop)
        route, generated, first_token_at = pb.Route(), 0, 0.0
        try:
            while (output := await call.read()) is not grpc.aio.EOF:
                if output.HasField("route"):
                    route = output.route
                if not output.tokens:
                    yield Piece()
                elif not generated:
                    self._router.prefilled(booking)
                    first_token_at = time.monotonic()
                for count, token in enumerate(output.tokens, 1):
                    generated += 1
                    finish_reason = output.finish_reason if count == len(output.tokens) else ""
                    fresh = "" if finish_reason == "stop" else text.push(token.id)  # an end token is not text
                    if not finish_reason and not text.stopped:
                        yield Piece(fresh, [token])
                        continue
                    fresh += text.finish()
                    told = _tell_route(route, booking.decode, 1e3 * (time.monotonic() - first_token_at))
                    finish_reason = "stop" if text.stopped else finish_reason
                    yield Piece(fresh, [token], Ending(finish_reason, generated, route.cached_tokens, told))
                    return
            raise ApiError(500, f"Worker {booking.decode} ended the answer without a reason.")
        except asyncio.CancelledError:
            if call in self._calls:
                raise
            raise ApiError(503, "The server is shutting down.") from None
        finally:
            self._calls.discard(call)
            call.cancel()


def _tell_route(route: pb.Route, decode_worker: str, since_first_token_ms: float) -> dict[str, Any]:
    return {
        "prefill_worker": route.prefill_worker or None,
        "decode_worker": decode_worker,
        "transport": route.transport or None,
        "transferred_tokens": route.transferred_tokens,
        "recomputed_tokens": route.recomputed_tokens,
        "migrations": 0,  # a request that has begun to answer is not moved
        "queue_ms": round(route.queue_ms, 2),
        "prefill_ms": round(route.prefill_ms, 2),
        "handoff_ms": round(route.handoff_ms, 2),
        "decode_ms": round(max(0.0, since_first_token_ms - route.handoff_ms), 2),
    }
