"""The `nccl` transport. A receiver connects to a sender once, and all their transfers share that."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

from torch import distributed

from kv_transfer.transports.base import (
    HOST_PART_BYTES,
    STALL_S,
    TRANSFER_ID_BYTES,
    BlockBatch,
    OpenTransfer,
    Staging,
    TransferError,
)
from kv_transfer.transports.nccl.backends import Backend
from kv_transfer.transports.nccl.control_link import ControlLink, MessageType
from kv_transfer.transports.nccl.device_lock import DeviceLock
from kv_transfer.transports.nccl.group_thread import RECEIVER, SENDER
from kv_transfer.transports.overlap import Crossing, overlap
from kv_transfer.transports.trailer import trailers
from serving_core.rpc.sockets import dialled_host, listen


@dataclass(frozen=True)
class _Address:
    host: str
    port: int
    token: bytes  # only those who were given the address may form a group
    gpu_id: str

    def encode(self) -> bytes:
        return f"{self.host} {self.port} {self.token.hex()} {self.gpu_id}".encode()

    @classmethod
    def decode(cls, address: bytes) -> "_Address":
        try:
            host, port, token, gpu_id = address.decode().split(" ")
            return cls(host, int(port), bytes.fromhex(token), gpu_id)
        except ValueError:
            raise TransferError("nccl: the peer's address is not one of this transport") from None


class ProcessGroupTransport:
    """Carries KV over NCCL between GPUs, or over Gloo between CPUs."""

    name = "nccl"

    def __init__(
        self,
        host: str,
        advertised_host: str,
        backend: Backend,
        device_lock: DeviceLock,
        part_bytes: int = HOST_PART_BYTES,
        deadline_s: float = STALL_S,
    ) -> None:
        self._device_lock = device_lock
        self._part_bytes = part_bytes
        self._host = host
        self._backend = backend
        self._deadline_s = deadline_s
        # A TCPStore looks up the name of its own address, so it needs a specific one.
        self._own_address = dialled_host(host, advertised_host)
        self._token = secrets.token_bytes(TRANSFER_ID_BYTES)
        listener = listen(host, 0)
        self.address = _Address(advertised_host, listener.getsockname()[1], self._token, backend.gpu_id).encode()
        self.links: dict[ControlLink, asyncio.Task[None]] = {}  # each until its group is gone
        self._ready_receivers: dict[bytes, asyncio.Queue[ControlLink]] = {}  # by transfer id
        self._expected: dict[bytes, tuple[Staging, asyncio.Future[None]]] = {}  # by part id
        self._dialled: dict[_Address, asyncio.Task[ControlLink]] = {}
        self._server = asyncio.create_task(asyncio.start_server(self._accept, sock=listener))

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        self._check_pair(peer)
        ready = asyncio.Queue[ControlLink]()
        part_trailers = trailers(transfer_id)

        async def send(part: BlockBatch, crossing: Crossing) -> None:
            trailer = next(part_trailers)
            staging = await part.pack(trailer)
            async with crossing:
                link = await ready.get()
                with link.waiter() as sent:
                    link.send(MessageType.SENDING, _part_id(trailer), len(staging))
                    link.enqueue(staging, sent)
                    await sent

        self._ready_receivers[transfer_id] = ready
        try:
            yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), send), self.name)
        finally:
            del self._ready_receivers[transfer_id]

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        link = await self._link_to(self._check_pair(peer))
        part_trailers = trailers(transfer_id)

        async def receive(part: BlockBatch, crossing: Crossing) -> None:
            trailer = next(part_trailers)
            staging = part.empty_staging()
            async with crossing:
                with link.waiter() as arrived:
                    self._expected[_part_id(trailer)] = staging, arrived
                    try:
                        link.send(MessageType.READY, transfer_id)
                        await arrived
                    finally:
                        self._expected.pop(_part_id(trailer), None)
            await part.unpack(staging, trailer)

        yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), receive), self.name)

    async def close(self) -> None:
        server = await self._server
        server.close()
        for dialling in self._dialled.values():
            dialling.cancel()
        for link in self.links:
            link.fail("this worker is stopping")
        if self.links:
            await asyncio.wait(self.links.values(), timeout=2 * self._deadline_s)

    def _check_pair(self, peer: bytes) -> _Address:
        address = _Address.decode(peer)
        if bool(address.gpu_id) != bool(self._backend.gpu_id):
            raise TransferError("nccl: one of the two workers is on a GPU and the other is not. Use --transport tcp.")
        if address.gpu_id and address.gpu_id == self._backend.gpu_id:
            raise TransferError(
                f"nccl needs two distinct GPUs, and both workers are on {address.gpu_id}. Use --transport auto."
            )
        return address

    async def _link_to(self, peer: _Address) -> ControlLink:
        self._dialled = {address: task for address, task in self._dialled.items() if not _has_failed(task)}
        if peer not in self._dialled:
            self._dialled[peer] = asyncio.create_task(self._dial(peer))
            # This retrieves any error, in case nobody waits for the link any more.
            self._dialled[peer].add_done_callback(_has_failed)
        return await asyncio.shield(self._dialled[peer])

    async def _dial(self, peer: _Address) -> ControlLink:
        try:
            async with asyncio.timeout(self._deadline_s):
                reader, writer = await asyncio.open_connection(peer.host, peer.port)
        except OSError as error:
            raise TransferError(f"nccl: cannot reach the peer ({str(error) or 'timed out'})") from None
        link = ControlLink(reader, writer, self._deadline_s)
        self._start(link, functools.partial(self._receive_on, peer))
        return link

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._start(ControlLink(reader, writer, self._deadline_s), self._send_on)

    def _start(self, link: ControlLink, serve: Callable[[ControlLink], Awaitable[None]]) -> None:
        async def run_link() -> None:
            heartbeats = asyncio.create_task(link.send_heartbeats())
            try:
                await serve(link)
            except (TransferError, OSError) as error:
                link.fail(str(error))
            finally:
                heartbeats.cancel()
                await link.end()
                del self.links[link]

        self.links[link] = asyncio.create_task(run_link())

    async def _send_on(self, link: ControlLink) -> None:
        async with asyncio.timeout(self._deadline_s):
            token, _ = await link.recv(MessageType.HELLO)
        if not secrets.compare_digest(token, self._token):
            return
        earlier = await link.is_earlier(self._device_lock, SENDER)
        listener = listen(self._host, 0)  # left to itself, the store would listen on every interface
        port = listener.getsockname()[1]
        link.form(
            self._backend,
            SENDER,
            lambda: self._store(self._own_address, port, listener.detach()),
            self._device_lock,
            earlier=earlier,
        )
        link.send(MessageType.STORE, number=port)
        while True:
            transfer_id, _ = await link.recv(MessageType.READY)
            if ready := self._ready_receivers.get(transfer_id):
                ready.put_nowait(link)

    async def _receive_on(self, peer: _Address, link: ControlLink) -> None:
        link.send(MessageType.HELLO, peer.token)
        earlier = await link.is_earlier(self._device_lock, RECEIVER)
        _, port = await link.recv(MessageType.STORE)
        link.form(self._backend, RECEIVER, lambda: self._store(peer.host, port), self._device_lock, earlier=earlier)
        while True:
            part_id, size = await link.recv(MessageType.SENDING)
            staging, arrived = self._expected.pop(part_id, (None, None))
            if staging is not None and len(staging) == size:
                link.enqueue(staging, arrived)
                continue
            link.enqueue(size)  # receive it into scratch memory, to keep both ends in step
            if arrived and not arrived.done():
                arrived.set_exception(TransferError("nccl: a part has another size than was asked for"))

    def _store(self, host: str, port: int, listener: int | None = None) -> distributed.Store:
        return distributed.TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=timedelta(seconds=self._deadline_s),
            wait_for_workers=False,
            master_listen_fd=listener,
        )


def _part_id(trailer: bytes) -> bytes:
    return trailer.ljust(TRANSFER_ID_BYTES, b"\0")


def _has_failed(dialling: asyncio.Task[ControlLink]) -> bool:
    if not dialling.done():
        return False
    return bool(dialling.cancelled() or dialling.exception() or dialling.result().failure)
