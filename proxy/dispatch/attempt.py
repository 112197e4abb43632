"""One worker's part of an answer: a single `Generate` call.

The call itself tells only that the worker has accepted the request, and at last its status. Everything between comes on
the worker's output stream, into this attempt's queue, however slow the client is. If too much waits there, the attempt
is *paused*: its call is cancelled, which frees the worker. The client gets what had come, and a new attempt goes on.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from proxy.dispatch.endings import AttemptEnded, Closed, Migrated, Paused, WorkerError, WorkerLost
from proxy.dispatch.output_queue import OutputQueue, queue_limit_bytes
from proxy.dispatch.output_stream import OutputStreams
from proxy.dispatch.retry_policy import AttemptState
from proxy.errors import ApiError
from proxy.processing.request import GenerationRequest
from proxy.routing.decision import RouteDecision
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs

_ABORT_TIMEOUT_S = 5.0
_LOST_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,
)
_HTTP_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


class Attempt:
    """Call `start`, then `read` until the choices have ended, then `close`. The first two raise `AttemptEnded`."""

    def __init__(
        self,
        request: GenerationRequest,
        state: AttemptState,
        message: pb.GenerateRequest,
        stub: stubs.DecodeStub,
        output_streams: OutputStreams,
        on_paused: Callable[[RouteDecision], None],
    ) -> None:
        self.request = request
        self.state = state
        self.decision = state.decision
        self.paused = False
        self._message = message
        self._stub = stub
        self._output_streams = output_streams
        self._on_paused = on_paused
        limit_bytes = queue_limit_bytes(message.engine_request, len(request.prompts) * request.n)
        self._queue = OutputQueue(limit_bytes, self._pause)
        self._subscription = contextlib.ExitStack()
        self._call: Any = None
        self._accepted: pb.Accepted | None = None
        self._interruption: Exception | None = None
        self._choices_to_abort: list[int] = []

    async def start(self) -> None:
        """Send the request, and return once the worker has accepted it."""
        if self._interruption:
            raise self._interruption
        subscription = self._output_streams.subscribe(self._stub, self.decision.decode, self._queue)
        self._message.output_stream, self._message.tag = self._subscription.enter_context(subscription)
        self._call = self._stub.Generate(self._message)
        self._accepted = await self._read_call()
        self.state.queued = self._accepted.queued
        if self.paused:
            self._call.cancel()

    async def read(self) -> pb.Output:
        """The next output that has tokens."""
        if self._choices_to_abort:
            await self._send_aborts()
        while True:
            output = await self._queue.get()
            kind = output.kind
            if kind == pb.Output.TOKENS:
                return output
            if kind == pb.Output.ADMITTED:
                self.state.queued = False
            elif kind == pb.Output.MIGRATE:
                raise Migrated
            else:
                await self._raise_status()

    def abort_choice(self, choice: int) -> None:
        """Have the worker stop that choice, and go on with the others. It is told at the next `read`."""
        self._choices_to_abort.append(choice)

    def interrupt(self, ending: Exception) -> None:
        """End the attempt from outside. Its reader gets `ending`, in place of any tokens that it has not read."""
        if self._interruption:
            return
        self._interruption = ending
        self._queue.abort(ending)
        if self._call:
            self._call.cancel()

    def close(self) -> None:
        """Free the worker. It is safe to call twice."""
        self.interrupt(Closed())
        self._subscription.close()

    def _pause(self) -> None:
        self.paused = True
        self._on_paused(self.decision)
        if self._accepted is not None:  # else `start` is about to read that, which a cancelled call would not tell
            self._call.cancel()

    async def _send_aborts(self) -> None:
        assert self._accepted is not None
        while self._choices_to_abort and not (self.paused or self._interruption):
            message = pb.AbortChoiceRequest(
                pairing=self._message.pairing, request_id=self._accepted.request_id, choice=self._choices_to_abort.pop()
            )
            with contextlib.suppress(grpc.aio.AioRpcError):  # it only saves work, and the stream shows a lost worker
                await self._stub.AbortChoice(message, timeout=_ABORT_TIMEOUT_S)

    async def _raise_status(self) -> NoReturn:
        """After the END output. The call's status is read only now, so that it cannot overtake any token."""
        await self._read_call()
        raise self._worker_error(500, "accepted the request twice")

    async def _read_call(self) -> pb.Accepted:
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise self._interruption or self._ending_for(error) from None
        except asyncio.CancelledError:
            # gRPC also raises this from a call that was cancelled here, although the reading task was not.
            task = asyncio.current_task()
            assert task
            if task.cancelling() or not (self._interruption or self.paused):
                raise
            raise self._interruption or Paused() from None
        if message is grpc.aio.EOF:
            raise WorkerError(ApiError(500, f"Worker {self.decision.decode} ended the answer without a reason."))
        accepted: pb.Accepted = message
        return accepted

    def _ending_for(self, error: grpc.aio.AioRpcError) -> AttemptEnded:
        if error.code() in _LOST_CODES:
            return WorkerLost(self.decision.decode, error.details())
        return self._worker_error(_HTTP_STATUS.get(error.code(), 500), error.details())

    def _worker_error(self, status: int, details: str | None) -> WorkerError:
        # A 400 can only be the grammar's fault, as the proxy has checked all else.
        constraint = self.request.constraint
        param = constraint.param if constraint and status == 400 else None
        return WorkerError(ApiError(status, f"Worker {self.decision.decode}: {details}", param))
