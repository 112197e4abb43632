"""Moves bytes between buffers and sockets on threads, so that the event loop copies none of them.

A thread makes one blocking, vectored call for all of a part's buffers, without the GIL. It stays
with a connection only for a short *turn*. If bytes are left after that, the connection waits on the
event loop until it is ready, and then queues for another turn. So a frozen peer holds no thread,
and a slow one takes turns with the others.
"""

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from kv_transfer.cancellation import run_on_thread
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.connections import socket_errors

MAX_THREADS = 32  # enough for eight peers' batches in flight. They start only as they are needed.
# Long enough for a part to cross a 10 Gb/s link in one turn. A cancellation waits for the turn's end.
TURN_S = 0.05
_MAX_BUFFERS_PER_CALL = os.sysconf("SC_IOV_MAX")

_Buffers: TypeAlias = Sequence[memoryview]
_Call: TypeAlias = Callable[[socket.socket, _Buffers], int]  # returns how many bytes it moved


class SocketThreads:
    """Sends and receives whole buffers. A failure is a `TransferError`, and deadlines are the caller's.

    Once a call has returned, raised or been cancelled, no thread touches its buffers or its socket.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="tcp")
        self._closed = False

    async def send(self, connection: socket.socket, buffers: _Buffers) -> None:
        loop = asyncio.get_running_loop()
        while buffers := await self._take_turn(_send, connection, buffers):
            await _until_ready(connection, loop.add_writer, loop.remove_writer)

    async def receive(self, connection: socket.socket, buffers: _Buffers) -> None:
        loop = asyncio.get_running_loop()
        while buffers := await self._take_turn(_receive, connection, buffers):
            await _until_ready(connection, loop.add_reader, loop.remove_reader)

    def close(self) -> None:
        """The threads end after the turns that have been asked for, and no more are given."""
        self._closed = True
        self._executor.shutdown(wait=False)

    async def _take_turn(self, call: _Call, connection: socket.socket, buffers: _Buffers) -> _Buffers:
        if self._closed:
            raise TransferError("tcp: the transport is closed")
        with socket_errors():
            return await run_on_thread(lambda: _move_for_a_turn(call, connection, buffers), self._executor)


async def _until_ready(
    connection: socket.socket, watch: Callable[..., None], unwatch: Callable[[socket.socket], object]
) -> None:
    ready = asyncio.Event()
    connection.setblocking(False)  # uvloop would do so anyway, without the socket object's knowing
    watch(connection, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(connection)


# The rest runs on the threads.


def _move_for_a_turn(call: _Call, connection: socket.socket, buffers: _Buffers) -> _Buffers:
    """Returns what is left to move."""
    if not connection.getblocking():
        _block_for_a_turn_at_most(connection)
    deadline = time.monotonic() + TURN_S
    while True:
        try:
            moved_bytes = call(connection, buffers[:_MAX_BUFFERS_PER_CALL])
        except BlockingIOError:  # not one byte moved in a whole turn
            return buffers
        buffers = _skip(buffers, moved_bytes)
        if not buffers or time.monotonic() >= deadline:
            return buffers


def _block_for_a_turn_at_most(connection: socket.socket) -> None:
    """The kernel keeps the time. With `settimeout`, each call would move only what is ready at once."""
    seconds, microseconds = divmod(round(TURN_S * 1e6), 1_000_000)
    timeval = struct.pack("ll", seconds, microseconds)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    connection.setblocking(True)


def _send(connection: socket.socket, buffers: _Buffers) -> int:
    return connection.sendmsg(buffers)


def _receive(connection: socket.socket, buffers: _Buffers) -> int:
    received_bytes, *_ = connection.recvmsg_into(buffers, 0, socket.MSG_WAITALL)
    if not received_bytes:
        raise TransferError("the peer closed the connection early")
    return received_bytes


def _skip(buffers: _Buffers, size_bytes: int) -> _Buffers:
    """The buffers without their first `size_bytes`."""
    for index, buffer in enumerate(buffers):
        if size_bytes < len(buffer):
            return [buffer[size_bytes:], *buffers[index + 1 :]]
        size_bytes -= len(buffer)
    return []
