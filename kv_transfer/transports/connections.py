"""A TCP connection for each transfer. The receiver dials, and opens with the transfer's id."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterator, Sequence

from kv_transfer.transports.base import STALL_S, TRANSFER_ID_BYTES, TransferError
from serving_core.rpc.sockets import listen


class Listener:
    """Hands each connection to the transfer that it names, and closes any other.

    A caller that opens with `watch_id` is kept connected, so that it learns at once of this process's end.
    """

    def __init__(self, host: str, advertised_host: str) -> None:
        self._socket = listen(host, 0)
        self.address = f"{advertised_host} {self._socket.getsockname()[1]}".encode()
        self.watch_id = secrets.token_bytes(TRANSFER_ID_BYTES)
        self.expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    @contextlib.contextmanager
    def expecting(self, transfer_id: bytes) -> Iterator[asyncio.Future[socket.socket]]:
        arrival = self.expected[transfer_id] = asyncio.get_running_loop().create_future()
        try:
            yield arrival
        finally:
            del self.expected[transfer_id]
            if not arrival.cancel() and not arrival.cancelled():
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
            task = asyncio.create_task(self._greet(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _greet(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as unclaimed, contextlib.suppress(TransferError, OSError):
            unclaimed.enter_context(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            name = bytearray(TRANSFER_ID_BYTES)
            async with asyncio.timeout(STALL_S):
                await receive_into(connection, [memoryview(name)])
            arrival = self.expected.get(bytes(name))
            if arrival and not arrival.done():
                arrival.set_result(connection)
                unclaimed.pop_all()
            elif secrets.compare_digest(name, self.watch_id):
                await until_closed(connection)


@contextlib.asynccontextmanager
async def dial(address: bytes, name: bytes) -> AsyncIterator[socket.socket]:
    """A connection to a `Listener`, opened with a transfer's id or with its `watch_id`."""
    loop = asyncio.get_running_loop()
    host, port = address.decode().split()
    with contextlib.ExitStack() as stack:
        with socket_errors():
            connection = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(connection, (host, int(port)))
            await loop.sock_sendall(connection, name)
        yield connection


async def receive_into(connection: socket.socket, buffers: Sequence[memoryview]) -> None:
    loop = asyncio.get_running_loop()
    with socket_errors():
        for rest in buffers:
            while len(rest):
                count = await loop.sock_recv_into(connection, rest)
                if not count:
                    raise TransferError("the peer closed the connection early")
                rest = rest[count:]


async def until_closed(connection: socket.socket) -> None:
    """For a connection on which nothing is said. Probes find a peer whose network went before it could close."""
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
