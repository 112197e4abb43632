"""The `nccl` transport. A receiver dials a sender once, and all transfers between the two then share that link."""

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
from kv_transfer.transports.nccl.control_link import Kind, Link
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


class GroupTransport:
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
        self._turns = device_lock
        self._part_bytes = part_bytes
        self._host, self._backend, self._deadline_s = host, backend, deadline_s
        self._own_address = dialled_host(host, advertised_host)  # a store looks its address's name up
        listener, self._token = listen(host, 0), secrets.token_bytes(TRANSFER_ID_BYTES)
        self.address = _Address(advertised_host, listener.getsockname()[1], self._token, backend.gpu_id).encode()
        self.links: dict[Link, asyncio.Task[None]] = {}  # each until its group is gone
        self._asks: dict[bytes, asyncio.Queue[Link]] = {}  # by transfer that is being sent
        self._expected: dict[bytes, tuple[Staging, asyncio.Future[None]]] = {}  # by part that was asked for
        self._dialled: dict[_Address, asyncio.Task[Link]] = {}
        self._server = asyncio.create_task(asyncio.start_server(self._accept, sock=listener))

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        self._check_pair(peer)
        asks = asyncio.Queue[Link]()
        part_seals = trailers(transfer_id)

        async def send(part: BlockBatch, crossing: Crossing) -> None:
            trailer = next(part_seals)
            staging = await part.pack(trailer)
            async with crossing:
                link = await asks.get()
                with link.waiter() as sent:
                    link.say(Kind.COMING, _part_id(trailer), len(staging))
                    link.move(staging, sent)
                    await sent

        self._asks[transfer_id] = asks
        try:
            yield OpenTransfer(lambda piece: overlap(piece.split(self._part_bytes), send), self.name)
        finally:
            del self._asks[transfer_id]

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        link = await self._link_to(self._check_pair(peer))
        part_seals = trailers(transfer_id)

        async def receive(part: BlockBatch, crossing: Crossing) -> None:
            trailer = next(part_seals)
            staging = part.empty_staging()
            async with crossing:
                with link.waiter() as arrived:
                    self._expected[_part_id(trailer)] = staging, arrived
                    try:
                        link.say(Kind.ASK, transfer_id)
                        await arrived
                    finally:
                        self._expected.pop(_part_id(trailer), None)
            await part.unpack(staging, trailer)

        yield OpenTransfer(lambda piece: overlap(piece.split(self._part_bytes), receive), self.name)

    async def close(self) -> None:
        (await self._server).close()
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

    async def _link_to(self, peer: _Address) -> Link:
        self._dialled = {address: task for address, task in self._dialled.items() if not _is_spent(task)}
        if peer not in self._dialled:
            self._dialled[peer] = asyncio.create_task(self._dial(peer))
            self._dialled[peer].add_done_callback(_is_spent)  # takes the error, in case nobody waits any more
        return await asyncio.shield(self._dialled[peer])

    async def _dial(self, peer: _Address) -> Link:
        try:
            async with asyncio.timeout(self._deadline_s):
                link = Link(*await asyncio.open_connection(peer.host, peer.port), self._deadline_s)
        except OSError as error:
            raise TransferError(f"nccl: cannot reach the peer ({str(error) or 'timed out'})") from None
        self._start(link, functools.partial(self._receive_on, peer))
        return link

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._start(Link(reader, writer, self._deadline_s), self._send_on)

    def _start(self, link: Link, serve: Callable[[Link], Awaitable[None]]) -> None:
        async def live() -> None:
            beating = asyncio.create_task(link.beat())
            try:
                await serve(link)
            except (TransferError, OSError) as error:
                link.fail(str(error))
            finally:
                beating.cancel()
                await link.end()
                del self.links[link]

        self.links[link] = asyncio.create_task(live())

    async def _send_on(self, link: Link) -> None:
        async with asyncio.timeout(self._deadline_s):
            token, _ = await link.hear(Kind.HELLO)
        if not secrets.compare_digest(token, self._token):
            return
        earlier = await link.is_earlier(self._turns, SENDER)
        listener = listen(self._host, 0)  # left to itself, the store would listen on every interface
        port = listener.getsockname()[1]
        link.form(
            self._backend,
            SENDER,
            lambda: self._store(self._own_address, port, listener.detach()),
            self._turns,
            earlier=earlier,
        )
        link.say(Kind.STORE, number=port)
        while True:
            transfer_id, _ = await link.hear(Kind.ASK)
            if asks := self._asks.get(transfer_id):
                asks.put_nowait(link)

    async def _receive_on(self, peer: _Address, link: Link) -> None:
        link.say(Kind.HELLO, peer.token)
        earlier = await link.is_earlier(self._turns, RECEIVER)
        _, port = await link.hear(Kind.STORE)
        link.form(self._backend, RECEIVER, lambda: self._store(peer.host, port), self._turns, earlier=earlier)
        while True:
            part_id, size = await link.hear(Kind.COMING)
            staging, arrived = self._expected.pop(part_id, (None, None))
            if staging is not None and len(staging) == size:
                link.move(staging, arrived)
                continue
            link.move(size)
            if arrived and not arrived.done():
                arrived.set_exception(TransferError("nccl: a piece has another size than was asked for"))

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


def _is_spent(dialling: asyncio.Task[Link]) -> bool:
    return dialling.done() and bool(dialling.cancelled() or dialling.exception() or dialling.result().failure)
