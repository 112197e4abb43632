"""One worker's part of an answer: a single `Generate` call.

The call itself tells only that the worker has accepted the request, and at last its status. Everything between comes on
the worker's output stream, and goes to the attempt's listener at once.
"""

import asyncio
import contextlib
from typing import Any, NoReturn, Protocol

import grpc

from proxy.coordination.interface import Booking
from proxy.dispatch.endings import AttemptEnded, Closed, Migrated, WorkerError, WorkerLost
from proxy.dispatch.output_stream import OutputStreams
from proxy.dispatch.retry_policy import AttemptState
from proxy.errors import ApiError
from proxy.processing.request import GenerationRequest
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


class AttemptListener(Protocol):
    """Is given an attempt's tokens as they arrive, until it has ended."""

    def on_plain_tokens(self, attempt: "Attempt", token_ids: list[int], now: float) -> None: ...

    def on_tokens(self, attempt: "Attempt", output: pb.Output, now: float) -> None: ...

    def flush(self, attempt: "Attempt") -> None: ...


class Attempt:
    """Call `start`, and then `wait`. `interrupt` frees the worker."""

    __slots__ = (
        "_accepted",
        "_call",
        "_choices_to_abort",
        "_ending",
        "_has_all_outputs",
        "_has_news",
        "_is_admitted",
        "_listener",
        "_message",
        "_output_streams",
        "_stub",
        "_subscription",
        "booking_id",
        "decision",
        "request",
        "state",
    )

    def __init__(
        self,
        booking_id: int,
        request: GenerationRequest,
        state: AttemptState[Booking],
        message: pb.GenerateRequest,
        stub: stubs.DecodeStub,
        output_streams: OutputStreams,
        listener: AttemptListener,
    ) -> None:
        self.booking_id = booking_id
        self.request = request
        self.state = state
        self.decision = state.decision
        self._message = message
        self._stub = stub
        self._output_streams = output_streams
        self._listener = listener
        self._subscription = contextlib.ExitStack()
        self._call: Any = None
        self._accepted: pb.Accepted | None = None
        self._is_admitted = False
        self._ending: Exception | None = None
        self._has_all_outputs = False
        self._choices_to_abort: list[int] = []
        self._has_news = asyncio.Event()  # of any of the last three

    async def start(self) -> None:
        """Send the request, and return once the worker has accepted it. Raises `AttemptEnded` if it does not."""
        if self._ending:
            raise self._ending
        subscription = self._output_streams.subscribe(self._stub, self.decision.decode, self)
        self._message.output_stream, self._message.tag = self._subscription.enter_context(subscription)
        self._call = self._stub.Generate(self._message)
        try:
            self._accepted = await self._read_call()
        except AttemptEnded as ending:
            self.interrupt(ending)
            if not self.state.num_tokens:  # tokens can overtake the reply, and prove as much
                raise
        else:
            self.state.queued = self._accepted.queued and not self._is_admitted

    async def wait(self) -> None:
        """Return once it is `Closed`. Any other ending is raised."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            await self._send_aborts()
            if isinstance(self._ending, Closed):  # a traceback would keep the request until the next full collection
                return
            if self._ending:
                raise self._ending
            if self._has_all_outputs:
                await self._raise_status()

    def abort_choice(self, choice: int) -> None:
        """Have the worker stop that choice, and go on with the others."""
        self._choices_to_abort.append(choice)
        self._has_news.set()

    def interrupt(self, ending: Exception) -> None:
        """End the attempt from outside, and take no more of its tokens. Only the first ending counts."""
        self._end(ending)
        if self._call:
            self._call.cancel()

    # What the output stream calls. A failure here is this request's alone, so its own task raises it.

    def on_plain_tokens(self, token_ids: list[int], now: float) -> None:
        try:
            self._listener.on_plain_tokens(self, token_ids, now)
        except Exception as error:
            self.interrupt(error)

    def on_output(self, serialized: bytes, now: float) -> None:
        try:
            self._take_output(pb.Output.FromString(serialized), now)
        except Exception as error:
            self.interrupt(error)

    def flush(self) -> None:
        try:
            self._listener.flush(self)
        except Exception as error:
            self.interrupt(error)

    def on_stream_lost(self, ending: WorkerLost) -> None:
        """The call is left open, as a worker that has not yet accepted the request will say why it cannot."""
        if not self._has_all_outputs:
            self._end(ending)

    def _take_output(self, output: pb.Output, now: float) -> None:
        kind = output.kind
        if kind == pb.Output.TOKENS:
            self._listener.on_tokens(self, output, now)
        elif kind == pb.Output.ADMITTED:
            self._is_admitted = True
            self.state.queued = False
        elif kind == pb.Output.MIGRATE:
            self._end(Migrated())
        else:
            self._has_all_outputs = True
            self._has_news.set()

    def _end(self, ending: Exception) -> None:
        if not self._ending:
            self._ending = ending
            self._subscription.close()
            self._has_news.set()

    async def _send_aborts(self) -> None:
        while self._choices_to_abort and not self._ending:
            assert self._accepted is not None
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
            raise self._ending_for(error) from None
        except asyncio.CancelledError:
            # gRPC also raises this from a call that was cancelled here, although the reading task was not.
            task = asyncio.current_task()
            assert task
            if task.cancelling() or not self._ending:
                raise
            raise self._ending from None
        if message is grpc.aio.EOF:
            raise WorkerError(ApiError(500, f"Worker {self.decision.decode} ended the answer without a reason."))
        accepted: pb.Accepted = message
        return accepted

    def _ending_for(self, error: grpc.aio.AioRpcError) -> AttemptEnded:
        if error.code() in _LOST_CODES:
            return WorkerLost(self.decision.decode, error.details())
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return Migrated()
        return self._worker_error(_HTTP_STATUS.get(error.code(), 500), error.details())

    def _worker_error(self, status: int, details: str | None) -> WorkerError:
        # A 400 can only be the grammar's fault, as the proxy has checked all else.
        constraint = self.request.constraint
        param = constraint.param if constraint and status == 400 else None
        return WorkerError(ApiError(status, f"Worker {self.decision.decode}: {details}", param))
