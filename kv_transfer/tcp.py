"""KV over a plain socket, from the sender's pool straight into the receiver's, or between pinned copies.

Each transfer has its own connection. The receiver dials and sends the transfer's id; all that follows is blocks.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator, Sequence

from kv_transfer.transport import STALL_S, TRANSFER_ID_BYTES, Move, Piece, TransferError
from serving_core.sockets import listen


class TcpTransport:
    name = "tcp"

    def __init__(self, host: str, advertised_host: str) -> None:
        self._listener = listen(host, 0)
        self.address = f"{advertised_host} {self._listener.getsockname()[1]}".encode()
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[Move]:
        loop = asyncio.get_running_loop()
        arrival = self._expected[transfer_id] = loop.create_future()

        async def send(piece: Piece) -> None:
            buffers, connection = await piece.read(), await arrival
            with _failing():
                for buffer in buffers:
                    await loop.sock_sendall(connection, buffer)

        try:
            yield send
        finally:
            del self._expected[transfer_id]
            if not arrival.cancel() and not arrival.cancelled():
                arrival.result().close()

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[Move]:
        loop = asyncio.get_running_loop()
        host, port = peer.decode().split()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
            connection.setblocking(False)
            with _failing():
                await loop.sock_connect(connection, (host, int(port)))
                await loop.sock_sendall(connection, transfer_id)

            async def receive(piece: Piece) -> None:
                async with piece.writing() as buffers:
                    await _receive(connection, buffers)

            yield receive

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # out of descriptors, or the caller has gone already
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._greet(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _greet(self, connection: socket.socket) -> None:
        """Hand a connection to the transfer it names. Any other is closed."""
        with contextlib.ExitStack() as unclaimed, contextlib.suppress(TransferError, OSError):
            unclaimed.enter_context(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transfer_id = bytearray(TRANSFER_ID_BYTES)
            async with asyncio.timeout(STALL_S):
                await _receive(connection, [memoryview(transfer_id)])
            if (arrival := self._expected.get(bytes(transfer_id))) and not arrival.done():
                arrival.set_result(connection)
                unclaimed.pop_all()


async def _receive(connection: socket.socket, buffers: Sequence[memoryview]) -> None:
    loop = asyncio.get_running_loop()
    with _failing():
        for rest in buffers:
            while len(rest):
                if not (count := await loop.sock_recv_into(connection, rest)):
                    raise TransferError("the sender closed the connection early")
                rest = rest[count:]


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"tcp: {error}") from error
