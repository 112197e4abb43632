"""KV over UCX, through ucxx. A piece is one tagged message, pushed to the worker address that the receiver gave.

ucxx cannot cancel one operation, and bytes go on landing after its task is cancelled. So a piece crosses between two
staging buffers that outlive the operation, and UCX never sees a pool. That also makes a piece one large message, which
UCX moves several times faster than a message a block. The staging is on the GPU if the pool is.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kv_transfer.seal import seals
from kv_transfer.transport import STALL_S, Move, Piece, TransferError
from serving_core.errors import SetupError
from serving_core.sockets import interface_of

_IDLE_WAKE_MS = 20


@dataclass(eq=False)
class _Link:
    """An endpoint that all transfers to one peer share."""

    endpoint: Any
    users: int = 0


class UcxTransport:
    """At most one in a process, made on the event loop that will use it: ucxx has one global context."""

    name = "ucx"

    def __init__(self, host: str, *, on_gpu: bool = False) -> None:
        os.environ.setdefault("UCX_LOG_LEVEL", "error")
        try:
            import ucxx
        except ImportError as error:
            raise SetupError(
                f"--transport ucx needs ucxx ({error}). In the checkout run: {sys.executable} -m pip install '.[ucx]'"
            ) from None
        self._ucxx = ucxx
        # Over shared memory, a peer's death would crash this process. UCX_* variables override both options.
        # UCX listens on every device that it may use, so it is given only the one that `host` is on.
        options = {"TLS": "^sm", "NET_DEVICES": interface_of(host) or "all"}
        try:
            ucxx.init(options, env_takes_precedence=True, enable_python_future=True)  # else a posted receive spins
        except ucxx.exceptions.UCXError as error:
            raise SetupError(f"UCX did not start: {error}. Check UCX_NET_DEVICES and UCX_TLS.") from None
        # Without its CUDA module UCX still starts, and would read a GPU's address as the host's. `cuda_support` is
        # true even then.
        if on_gpu and "cuda" not in ucxx.core._get_ctx().context.info:
            ucxx.stop_notifier_thread()
            raise SetupError(
                "UCX cannot reach GPU memory. It needs libnvidia-ml.so.1, the ucx extra for the driver's CUDA version, "
                "and cuda_copy in UCX_TLS if that is set. Or use --transport tcp."
            )
        # ucxx's progress thread wakes each millisecond in case it missed an event, which costs 2% of a core when idle.
        worker = ucxx.core._get_ctx().worker
        worker.stop_progress_thread()
        worker.start_progress_thread(epoll_timeout=_IDLE_WAKE_MS)
        self.address = bytes(ucxx.get_worker_address())
        self._links: dict[bytes, _Link] = {}
        self._operations: set[asyncio.Future[Any]] = set()

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[Move]:
        link, tags, last = await self._link_to(peer), seals(transfer_id), None

        async def send(piece: Piece) -> None:
            nonlocal last
            tag = next(tags)
            staging = await piece.pack(tag)
            last = self._start(link.endpoint.send(staging, int.from_bytes(tag), force_tag=True))
            await asyncio.shield(last)

        link.users += 1
        try:
            yield send
        finally:
            link.users -= 1
            # Only closing the endpoint frees a send that nobody receives. The transfers that share it finish first.
            if last and not last.done() and self._links.get(peer) is link:
                del self._links[peer]
            if not link.users and self._links.get(peer) is not link:
                asyncio.get_running_loop().call_later(STALL_S, link.endpoint.abort)

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[Move]:
        tags = seals(transfer_id)

        async def receive(piece: Piece) -> None:
            tag, staging = next(tags), piece.blank()
            operation = self._start(self._ucxx.recv(staging, int.from_bytes(tag)))
            try:
                await asyncio.shield(operation)
            except asyncio.CancelledError:
                asyncio.get_running_loop().call_later(STALL_S, lambda: self._start(self._flush(operation, tag)))
                raise
            await piece.unpack(staging, tag)

        yield receive

    async def close(self) -> None:
        while self._links:
            self._links.popitem()[1].endpoint.abort()
        self._ucxx.stop_notifier_thread()

    async def _link_to(self, peer: bytes) -> _Link:
        for address in [address for address, link in self._links.items() if link.endpoint.closed]:
            del self._links[address]
        if peer not in self._links:
            with self._failing():
                address = self._ucxx.get_ucx_address_from_buffer(peer)
                self._links[peer] = _Link(await self._ucxx.create_endpoint_from_worker_address(address))
        return self._links[peer]

    async def _flush(self, receive: asyncio.Future[Any], tag: bytes) -> None:
        """End a receive whose message never came, and so free its staging, by sending it one ourselves."""
        if not receive.done():
            link = await self._link_to(self.address)
            await link.endpoint.send(np.zeros(1, np.uint8), int.from_bytes(tag), force_tag=True)

    def _start(self, operation: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        """Run an operation to its end, which keeps its staging alive whatever becomes of the caller."""

        async def run() -> None:
            with self._failing():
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
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (self._ucxx.exceptions.UCXError, ValueError) as error:
            raise TransferError(f"ucx: {error}") from error
