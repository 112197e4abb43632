"""A TCP connection for each transfer. The receiver connects, and first sends the transfer's id."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

from kv_transfer.transports.base import STALL_S, TRANSFER_ID_BYTES, TransferError
from serving_core.rpc.sockets import address_family, listen


class Listener:
    """Hands each connection to the transfer that it names, and closes any other.

    A caller that opens with `watch_id` is kept connected, so it learns at once when this process ends.
    """

    def __init__(self, host: str, advertised_host: str) -> None:
        self._socket = listen(host, 0)
        self.address = f"{advertised_host} {self._socket.getsockname()[1]}".encode()
        self.watch_id = secrets.token_bytes(TRANSFER_ID_BYTES)
        self.expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    @contextlib.contextmanager
    def expecting(self, transfer_id: bytes) -> Iterator[asyncio.Future[socket.socket]]:
        """Yield a future for the transfer's connection, which is closed when the block ends."""
        arrival = self.expected[transfer_id] = asyncio.get_running_loop().create_future()
        try:
            yield arrival
        finally:
            del self.expected[transfer_id]
            arrival.cancel()  # which has no effect if the connection has come
            if not arrival.cancelled():
                arrival.result().close()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # out of descriptors, or the caller has gone already
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._identify(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _identify(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as unclaimed, contextlib.suppress(TransferError, OSError):
            unclaimed.enter_context(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opening_id = bytearray(TRANSFER_ID_BYTES)
            async with asyncio.timeout(STALL_S):
                await receive_into(connection, memoryview(opening_id))
            arrival = self.expected.get(bytes(opening_id))
            if arrival and not arrival.done():
                arrival.set_result(connection)
                unclaimed.pop_all()
            elif secrets.compare_digest(opening_id, self.watch_id):
                await until_closed(connection)


@contextlib.asynccontextmanager
async def dial(address: bytes, opening_id: bytes) -> AsyncIterator[socket.socket]:
    """A connection to a `Listener`, opened with a transfer's id or with its `watch_id`."""
    loop = asyncio.get_running_loop()
    host, port = address.decode().split()
    with contextlib.ExitStack() as stack:
        with socket_errors():
            connection = stack.enter_context(socket.socket(address_family(host)))
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(connection, (host, int(port)))
            await loop.sock_sendall(connection, opening_id)
        yield connection


async def receive_into(connection: socket.socket, unfilled: memoryview) -> None:
    """Receive a short control message, on the event loop."""
    loop = asyncio.get_running_loop()
    with socket_errors():
        while len(unfilled):
            count = await loop.sock_recv_into(connection, unfilled)
            if not count:
                raise TransferError("the peer closed the connection early")
            unfilled = unfilled[count:]


async def until_closed(connection: socket.socket) -> None:
    """Wait for the end of a connection that carries no data.

    Keep-alive probes detect a peer that lost its network before it could close.
    """
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    with contextlib.suppress(OSError):
        await asyncio.get_running_loop().sock_recv(connection, 1)


@contextlib.contextmanager
def socket_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"tcp: {error}") from error
