"""One worker's part of an answer: a single request on that worker's stream.

Its tokens go to the attempt's listener as they are read, and wake no task.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from proxy.coordination.interface import Booking
from proxy.dispatch.endings import AttemptEnded, Closed, Migrated, WorkerError, WorkerLost
from proxy.dispatch.retry_policy import AttemptState
from proxy.dispatch.worker_stream import WorkerStream
from proxy.errors import ApiError
from proxy.processing.request import GenerationRequest
from serving_core.rpc import baton_pb2 as pb

_HTTP_STATUS = {pb.Output.INVALID: 400, pb.Output.FULL: 429}


class AttemptListener(Protocol):
    """Is given an attempt's tokens as they arrive, until it has ended."""

    def on_plain_tokens(self, attempt: "Attempt", token_ids: list[int], now: float) -> None: ...

    def on_tokens(self, attempt: "Attempt", output: pb.Output, now: float) -> None: ...

    def flush(self, attempt: "Attempt") -> None: ...


class Attempt:
    """Call `start`, and then `wait`. `interrupt` frees the worker."""

    __slots__ = (
        "_accepted",
        "_ended",
        "_ending",
        "_find_stream",
        "_listener",
        "_message",
        "_stream",
        "_tag",
        "_worker_has_ended",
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
        find_stream: Callable[[], WorkerStream],
        listener: AttemptListener,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.booking_id = booking_id
        self.request = request
        self.state = state
        self.decision = state.decision
        self._message = message
        self._find_stream = find_stream
        self._listener = listener
        self._stream: WorkerStream | None = None  # while it is subscribed there
        self._tag = 0
        self._worker_has_ended = False
        self._accepted: asyncio.Future[bool] = loop.create_future()  # False if it has ended first
        self._ended: asyncio.Future[bool] = loop.create_future()
        self._ending: BaseException | None = None

    async def start(self) -> None:
        """Send the request, and return once the worker has accepted it. Raises `AttemptEnded` if it does not."""
        if not self._ending:
            self._stream = self._find_stream()
            self._tag = self._stream.send(self._message, self)
        if not await self._accepted:
            assert self._ending
            raise self._ending

    async def wait(self) -> None:
        """Return once it is `Closed`. Any other ending is raised."""
        await self._ended
        assert self._ending
        if not isinstance(self._ending, Closed):  # a traceback would keep the request until the next full collection
            raise self._ending

    def abort_choice(self, choice: int) -> None:
        """Have the worker stop that choice, and go on with the others."""
        if self._stream:
            self._stream.abort_choice(self._tag, choice)

    def interrupt(self, ending: BaseException) -> None:
        """End the attempt, and take no more of its tokens. Only the first ending counts."""
        if self._ending:
            return
        self._ending = ending
        if self._stream:
            self._stream.unsubscribe(self._tag, cancel=not self._worker_has_ended)
            self._stream = None
        _settle(self._accepted, False)
        _settle(self._ended, True)

    # What the stream calls. A failure here is this request's alone, so its own task raises it. That includes a panic
    # in tokenizers, which is no `Exception`.

    def on_plain_tokens(self, token_ids: list[int], now: float) -> None:
        try:
            self._listener.on_plain_tokens(self, token_ids, now)
        except BaseException as error:
            self.interrupt(error)

    def on_output(self, serialized: bytes, now: float) -> None:
        try:
            self._take_output(pb.Output.FromString(serialized), now)
        except BaseException as error:
            self.interrupt(error)

    def flush(self) -> None:
        try:
            if not self._ending:
                self._listener.flush(self)
        except BaseException as error:
            self.interrupt(error)

    def _take_output(self, output: pb.Output, now: float) -> None:
        kind = output.kind
        if kind == pb.Output.TOKENS:
            self._listener.on_tokens(self, output, now)
        elif kind == pb.Output.ACCEPTED:
            self.state.queued = output.queued
            _settle(self._accepted, True)
        elif kind == pb.Output.ADMITTED:
            self.state.queued = False
        elif kind == pb.Output.MIGRATE:
            self.interrupt(Migrated())
        else:
            self._worker_has_ended = True
            self._listener.flush(self)  # which closes the attempt if its choices have all ended
            if not self._ending:
                self.interrupt(self._ending_for(output))

    def _ending_for(self, end: pb.Output) -> AttemptEnded:
        worker_id = self.decision.decode
        if end.failure == pb.Output.NONE:
            return WorkerError(ApiError(500, f"Worker {worker_id} ended the answer without a reason."))
        if end.failure == pb.Output.UNAVAILABLE:
            return WorkerLost(worker_id, end.reason)
        if end.failure == pb.Output.ADAPTER_MISSING:
            return Migrated()
        status = _HTTP_STATUS.get(end.failure, 500)
        # A 400 can only be the grammar's fault, as the proxy has checked all else.
        constraint = self.request.constraint
        param = constraint.param if constraint and status == 400 else None
        return WorkerError(ApiError(status, f"Worker {worker_id}: {end.reason}", param))


def _settle(future: asyncio.Future[bool], result: bool) -> None:
    if not future.done():  # it is cancelled with the task that waits for it
        future.set_result(result)
