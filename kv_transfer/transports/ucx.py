"""KV over UCX, through ucxx. Each part is one tagged message to the receiver's UCX worker.

ucxx cannot cancel one operation, and bytes keep arriving after its task is cancelled. So a part
crosses between two staging buffers that outlive the operation, and UCX never sees a pool. That also
makes a part one large message, which UCX moves several times faster than a message for each block.
A GPU's staging is in pinned host memory, unless the link can take it from the GPU directly.

A part's trailer also serves as its tag.
"""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kv_transfer.transports.base import HOST_PART_BYTES, STALL_S, BlockBatch, OpenTransfer, TransferError
from kv_transfer.transports.overlap import Crossing, overlap
from kv_transfer.transports.trailer import trailers
from kv_transfer.transports.ucx_abilities import (
    add_gpu_facts,
    rdma_ports,
    read_abilities,
    stages_on_gpu,
    start_cuda,
    try_registering,
)
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import is_loopback
from serving_core.rpc.sockets import interface_of

_IDLE_WAKE_MS = 20


def net_devices(host: str, rdma: Sequence[str]) -> str:
    """The value for UCX_NET_DEVICES, as UCX listens on every device that it may use.

    It gets the interface that `host` is on and, beyond loopback, the RDMA ports.
    """
    interface = interface_of(host)
    if interface is None:
        return "all"
    return interface if is_loopback(host) else ",".join([interface, *rdma])


@dataclass(eq=False)
class _Link:
    """An endpoint that all transfers to one peer share."""

    endpoint: Any
    users: int = 0


class UcxTransport:
    """The `ucx` transport, which can use RDMA.

    ucxx has one global context. So make at most one in a process, on the event loop that uses it.
    """

    name = "ucx"

    def __init__(self, host: str, part_bytes: int = HOST_PART_BYTES, *, on_gpu: bool = False) -> None:
        os.environ.setdefault("UCX_LOG_LEVEL", "error")
        try:
            import ucxx
        except ImportError as error:
            raise SetupError(
                f"--transport ucx needs ucxx ({error}). In the checkout run: {sys.executable} -m pip install '.[ucx]'"
            ) from None
        self._ucxx = ucxx
        if on_gpu:
            start_cuda()
        # Over shared memory, a peer's death would crash this process.
        # UCX_* variables override both options.
        options = {"TLS": "^sm", "NET_DEVICES": net_devices(host, rdma_ports() if on_gpu else [])}
        try:
            # Without Python futures, a posted receive would spin.
            ucxx.init(options, env_takes_precedence=True, enable_python_future=True)
        except ucxx.exceptions.UCXError as error:
            raise SetupError(f"UCX did not start: {error}. Check UCX_NET_DEVICES and UCX_TLS.") from None
        context = ucxx.core._get_ctx().context
        gpu_registration = functools.partial(try_registering, context.handle, "cuda") if on_gpu else None
        self.abilities = read_abilities(context.info, gpu_registration)
        if on_gpu:
            add_gpu_facts(self.abilities)
        # ucxx's progress thread wakes each millisecond in case it missed an event, which costs 2%
        # of a core when idle.
        worker = ucxx.core._get_ctx().worker
        worker.stop_progress_thread()
        worker.start_progress_thread(epoll_timeout=_IDLE_WAKE_MS)
        self._worker_address = bytes(ucxx.get_worker_address())
        self.address = pb.UcxAddress(worker=self._worker_address, abilities=self.abilities).SerializeToString()
        self._part_bytes = part_bytes
        self._on_gpu = on_gpu
        self._links: dict[bytes, _Link] = {}
        self._operations: set[asyncio.Future[Any]] = set()

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        receiver = pb.UcxAddress.FromString(peer)
        on_host = not stages_on_gpu(self.abilities, receiver.abilities)
        link = await self._link_to(receiver.worker)
        tags = trailers(transfer_id)
        last_send: asyncio.Future[Any] | None = None

        async def send(part: BlockBatch, crossing: Crossing) -> None:
            nonlocal last_send
            tag = next(tags)
            staging = await part.pack(tag, on_host=on_host)
            async with crossing:
                last_send = self._start(link.endpoint.send(staging, int.from_bytes(tag), force_tag=True))
                await asyncio.shield(last_send)

        link.users += 1
        try:
            yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), send), self.name)
        finally:
            link.users -= 1
            # Only closing the endpoint frees a send that nobody receives. The other transfers that
            # share the endpoint finish first.
            if last_send and not last_send.done() and self._links.get(receiver.worker) is link:
                del self._links[receiver.worker]
            if not link.users and self._links.get(receiver.worker) is not link:
                asyncio.get_running_loop().call_later(STALL_S, link.endpoint.abort)

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        on_host = not stages_on_gpu(self.abilities, pb.UcxAddress.FromString(peer).abilities)
        tags = trailers(transfer_id)

        async def receive(part: BlockBatch, crossing: Crossing) -> None:
            tag = next(tags)
            staging = part.empty_staging(on_host=on_host)
            async with crossing:
                operation = self._start(self._ucxx.recv(staging, int.from_bytes(tag)))
                try:
                    await asyncio.shield(operation)
                except asyncio.CancelledError:
                    loop = asyncio.get_running_loop()
                    loop.call_later(STALL_S, lambda: self._start(self._end_abandoned_receive(operation, tag)))
                    raise
            await part.unpack(staging, tag)

        reason = ""
        if self._on_gpu:
            reason = "through pinned host memory" if on_host else "straight to GPU memory"
        yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), receive), self.name, reason)

    async def close(self) -> None:
        while self._links:
            _, link = self._links.popitem()
            link.endpoint.abort()
        self._ucxx.stop_notifier_thread()

    async def _link_to(self, peer: bytes) -> _Link:
        closed = [address for address, link in self._links.items() if link.endpoint.closed]
        for address in closed:
            del self._links[address]
        if peer not in self._links:
            with self._ucx_errors():
                address = self._ucxx.get_ucx_address_from_buffer(peer)
                self._links[peer] = _Link(await self._ucxx.create_endpoint_from_worker_address(address))
        return self._links[peer]

    async def _end_abandoned_receive(self, receive: asyncio.Future[Any], tag: bytes) -> None:
        """End a receive whose message never came, and so free its staging, by sending it one ourselves."""
        if not receive.done():
            link = await self._link_to(self._worker_address)
            await link.endpoint.send(np.zeros(1, np.uint8), int.from_bytes(tag), force_tag=True)

    def _start(self, operation: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        """Run an operation to its end, which keeps its staging alive whatever becomes of the caller."""

        async def run() -> None:
            with self._ucx_errors():
                await operation

        def forget(task: asyncio.Future[Any]) -> None:
            self._operations.discard(task)
            if task.cancelled():  # by the loop's shutdown, perhaps before it began
                operation.close()
            else:
                task.exception()  # a caller that still waits has it; any other has no use for it

        task = asyncio.ensure_future(run())
        self._operations.add(task)
        task.add_done_callback(forget)
        return task

    @contextlib.contextmanager
    def _ucx_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._ucxx.exceptions.UCXError, ValueError) as error:
            raise TransferError(f"ucx: {error}") from error
