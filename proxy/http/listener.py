"""Accepts HTTP connections, and never so many that the proxy has no descriptor left for its workers and Redis."""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, cast

import uvicorn
from starlette.types import ASGIApp

from proxy.http.connection import Connection, ConnectionLimits

log = logging.getLogger(__name__)

_MAX_ACCEPTS_AT_ONCE = 32
_DEADLINE_CHECK_PERIOD_S = 1.0
_RETRY_WHEN_FULL_S = 0.02
_WARNING_PERIOD_S = 60.0
_SHUTDOWN_FLUSH_S = 2  # at the very end, for clients to take what was sent
_SPARE_CONNECTIONS = 16384  # beside those of the requests in flight


class ConnectionSource(Protocol):
    """A listening socket that does not block, or something that acts like one."""

    def fileno(self) -> int: ...

    def accept(self) -> tuple[socket.socket, object]: ...

    def close(self) -> None: ...


def max_connections(max_in_flight: int) -> int:
    """How many connections to keep open, leaving some file descriptors for the proxy's own use."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max_in_flight + _SPARE_CONNECTIONS
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    reserved = min(descriptors // 4, 1024)
    return min(wanted, descriptors - reserved)


class _Server(uvicorn.Server):
    """uvicorn's server, which leaves signals to whoever runs the proxy."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class Listener:
    """Serves an ASGI app on a socket. When it is full, idle connections give way to new ones.

    It accepts them itself, as uvicorn takes all that come and hears of one only after its TLS handshake.
    """

    def __init__(
        self,
        app: ASGIApp,
        listening: ConnectionSource,
        capacity: int,
        limits: ConnectionLimits,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        self._socket = listening
        self._capacity = capacity
        self._limits = limits
        self._config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,  # nothing reads the client's address
            timeout_keep_alive=int(limits.idle_s) + 1,  # `Connection` has the deadline that counts
            timeout_graceful_shutdown=_SHUTDOWN_FLUSH_S,
        )
        self._config.load()
        self._server = _Server(self._config)
        self._connections = cast(set[Connection], self._server.server_state.connections)
        self._handshakes: dict[asyncio.Task[None], float] = {}  # each with the time that it began
        self._warned_at = -_WARNING_PERIOD_S

    @property
    def is_sending(self) -> bool:
        """Whether some client has yet to take bytes that were written."""
        return any(connection.is_sending for connection in self._connections)

    async def run(self) -> None:
        """Serve until cancelled. Requests that are under way then get only a moment."""
        http = asyncio.create_task(self._server.serve(sockets=[]))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._accept())
                tasks.create_task(self._check_deadlines())
                await asyncio.shield(http)
        finally:
            self._socket.close()
            for task in self._handshakes:
                task.cancel()
            self._server.should_exit = True
            await http

    async def _accept(self) -> None:
        while True:
            await wait_until_readable(self._socket)
            room = self._capacity - len(self._connections) - len(self._handshakes)
            if room <= 0:
                await self._make_room(f"{self._capacity} connections are open")
                continue
            try:
                for _ in range(min(room, _MAX_ACCEPTS_AT_ONCE)):
                    client, _ = self._socket.accept()
                    self._start_connection(client)
            except (BlockingIOError, ConnectionError):
                continue  # no more are waiting, or this one gave up
            except OSError as error:
                await self._make_room(f"A connection cannot be accepted ({error.strerror})")

    def _start_connection(self, client: socket.socket) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            del self._handshakes[task]
            if task.cancelled() or task.exception():  # a failed handshake is the client's, and is not logged
                client.close()

        task = asyncio.create_task(self._handshake(client))
        self._handshakes[task] = time.monotonic()
        task.add_done_callback(on_done)

    async def _handshake(self, client: socket.socket) -> None:
        def make_connection() -> Connection:
            return Connection(self._limits, config=self._config, server_state=self._server.server_state, app_state={})

        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().connect_accepted_socket(
            make_connection,
            client,
            ssl=self._config.ssl,
            ssl_handshake_timeout=self._limits.header_s if self._config.ssl else None,
        )

    async def _make_room(self, reason: str) -> None:
        """Close the connections that have been idle longest. Where all are busy, new ones wait in the backlog."""
        now = time.monotonic()
        if now - self._warned_at > _WARNING_PERIOD_S:
            self._warned_at = now
            log.warning("%s, so idle ones are closed and new ones may wait. Raise `ulimit -n`, or add a proxy.", reason)
        # Each candidate is the time that it became idle, and the way to close it.
        idle: list[tuple[float, Callable[[], object]]] = []
        for handshake, since in self._handshakes.items():
            idle.append((since, handshake.cancel))
        for connection in self._connections:
            idle.append((connection.idle_since, connection.transport.abort))
        evictable = [(since, close) for since, close in idle if now - since > self._limits.evictable_s]
        evictable.sort(key=lambda candidate: candidate[0])
        max_evictions = 1 + self._capacity // 8
        for _, close in evictable[:max_evictions]:
            close()
        await asyncio.sleep(_RETRY_WHEN_FULL_S)

    async def _check_deadlines(self) -> None:
        while True:
            await asyncio.sleep(min(_DEADLINE_CHECK_PERIOD_S, self._limits.header_s))
            now = time.monotonic()
            for connection in list(self._connections):
                connection.check_deadlines(now)


async def wait_until_readable(listening: ConnectionSource) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(listening.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listening.fileno())
