"""KV over a plain socket: from pool to pool on a CPU, and between pinned copies on a GPU.

Each transfer has its own connection. After the transfer's id, it carries only the blocks' bytes.
"""

import contextlib
from collections.abc import AsyncIterator

from kv_transfer.transports.base import HOST_PART_BYTES, BlockBatch, OpenTransfer
from kv_transfer.transports.connections import Listener, dial
from kv_transfer.transports.overlap import Crossing, overlap
from kv_transfer.transports.socket_threads import SocketThreads


class TcpTransport:
    """The transport that needs nothing but a network."""

    name = "tcp"

    def __init__(self, host: str, advertised_host: str, part_bytes: int = HOST_PART_BYTES) -> None:
        self.listener = Listener(host, advertised_host)
        self.address = self.listener.address
        self._part_bytes = part_bytes
        self._threads = SocketThreads()

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        async def send(part: BlockBatch, crossing: Crossing) -> None:
            buffers = await part.read()
            async with crossing:
                connection = await arrival
                await self._threads.send(connection, buffers)

        with self.listener.expecting(transfer_id) as arrival:
            yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), send), self.name)

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        async def receive(part: BlockBatch, crossing: Crossing) -> None:
            async with part.writing() as buffers, crossing:
                await self._threads.receive(connection, buffers)

        async with dial(peer, transfer_id) as connection:
            yield OpenTransfer(lambda batch: overlap(batch.split(self._part_bytes), receive), self.name)

    async def close(self) -> None:
        self._threads.close()
        await self.listener.close()
