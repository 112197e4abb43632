"""The worker's end of a `Generate` call, which carries all of one proxy's requests here, and all their outputs back.

A request is then only a part of a message, which costs both ends much less than a call of its own.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from decode_service.output_stream import OutputStream
from serving_core.errors import AdapterMissing, InvalidRequest, QueueFull, RequestFailed, Unavailable
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context

log = logging.getLogger(__name__)

_FAILURES = {
    InvalidRequest: pb.Output.INVALID,
    QueueFull: pb.Output.FULL,
    Unavailable: pb.Output.UNAVAILABLE,
    AdapterMissing: pb.Output.ADAPTER_MISSING,
    RequestFailed: pb.Output.INTERNAL,
}


@dataclass
class OpenRequest:
    """One request of a proxy, from its arrival to its last output."""

    message: pb.GenerateRequest
    outputs: OutputStream
    abort_choice: Callable[[int], None] | None = None  # once the request has been accepted


class ProxyStream:
    """Runs `answer` on a task for each request, and tells the proxy how each has ended."""

    def __init__(
        self, context: Context, outputs: OutputStream, answer: Callable[[OpenRequest], Awaitable[None]]
    ) -> None:
        self._context = context
        self._outputs = outputs
        self._answer = answer
        self._requests: dict[int, OpenRequest] = {}  # by tag
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by tag

    async def run(self, first_commands: pb.Commands) -> None:
        """Until the call ends, which cancels its requests."""
        self._obey(first_commands)
        ends = [asyncio.create_task(self._read()), asyncio.create_task(self._outputs.run(self._context))]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            tasks = [*ends, *self._tasks.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self) -> None:
        while (commands := await self._context.read()) is not grpc.aio.EOF:
            self._obey(commands)

    def _obey(self, commands: pb.Commands) -> None:
        """A command may cross its request's last output, and then finds nothing to do."""
        for aborted in commands.aborted_choices:
            request = self._requests.get(aborted.tag)
            if request and request.abort_choice:
                request.abort_choice(aborted.choice)
        for tag in commands.cancelled_tags:
            if tag in self._tasks:
                self._tasks[tag].cancel()
        for serialized in commands.requests:
            self._start(pb.GenerateRequest.FromString(serialized))

    def _start(self, message: pb.GenerateRequest) -> None:
        tag = message.tag

        def forget(task: asyncio.Task[None]) -> None:
            del self._requests[tag]
            del self._tasks[tag]

        self._requests[tag] = OpenRequest(message, self._outputs)
        self._tasks[tag] = asyncio.create_task(self._serve(self._requests[tag]))
        self._tasks[tag].add_done_callback(forget)

    async def _serve(self, request: OpenRequest) -> None:
        end = pb.Output(kind=pb.Output.END)
        try:
            await self._answer(request)
        except asyncio.CancelledError:
            end.failure = pb.Output.UNAVAILABLE
            end.reason = "it has cancelled the request"
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            end.failure, end.reason = _describe(error)
        finally:
            self._outputs.put(request.message.tag, end)


def _describe(error: BaseException) -> tuple[pb.Output.Failure, str]:
    for kind, failure in _FAILURES.items():
        if isinstance(error, kind):
            return failure, str(error)
    log.error("A request has failed.", exc_info=error)
    return pb.Output.INTERNAL, f"unexpected {type(error).__name__}: {error}"
