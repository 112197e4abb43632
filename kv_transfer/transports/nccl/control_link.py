"""The link from one sender to one receiver: a process group for the bytes, and a control socket.

NCCL has no tags, and matches sends with receives only by their order. So the receiver sends READY
when a transfer has a buffer waiting, and the sender sends SENDING just as it queues that part. The
receiver queues a receive for each SENDING, into scratch memory if its transfer has ended meanwhile.
Both queues then have the order of the SENDING messages, whichever transfers stall or are cancelled,
and no operation starts before its partner is about to. Each end sends LOCKED once it has its
device's lock for that operation (see device_lock.py).

The socket also shows a peer's death at once, and missing heartbeats show a frozen peer. Either ends
the link and its group.
"""

import asyncio
import contextlib
import struct
import time
from collections.abc import Callable, Iterator
from enum import IntEnum

from torch import distributed

from kv_transfer.transports.base import TRANSFER_ID_BYTES, Staging, TransferError
from kv_transfer.transports.nccl.backends import Backend
from kv_transfer.transports.nccl.device_lock import DeviceLock
from kv_transfer.transports.nccl.group_thread import SENDER, GroupThread

_MESSAGE = struct.Struct(f"<B{TRANSFER_ID_BYTES}sQ")  # kind, an id, a number
_HEARTBEATS_PER_DEADLINE = 20


class MessageType(IntEnum):
    """The messages on a control socket, each with who sends it and what it carries."""

    HELLO = 1  # receiver: the token from the sender's address
    STORE = 2  # sender: the port at which the group is formed
    READY = 3  # receiver: a transfer's id
    SENDING = 4  # sender: a part's id, and its size
    HEARTBEAT = 5
    ORDER = 6  # both: its worker's position in the lock order
    LOCKED = 7  # both


class ControlLink:
    """One end of a link. It owns the control socket and, once formed, the group's thread."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, deadline_s: float) -> None:
        self._reader = reader
        self._writer = writer
        self.deadline_s = deadline_s
        self._group: GroupThread | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self.failure: str | None = None
        self.last_heard_s = time.monotonic()

    def send(self, kind: MessageType, identifier: bytes = b"", number: int = 0) -> None:
        if not self._writer.is_closing():
            self._writer.write(_MESSAGE.pack(kind, identifier, number))

    async def recv(self, expected: MessageType) -> tuple[bytes, int]:
        """The id and number of the next message, which must be of the `expected` type.

        HEARTBEAT and LOCKED messages are handled on the way.
        """
        while True:
            try:
                async with asyncio.timeout(self.deadline_s):
                    kind, identifier, number = _MESSAGE.unpack(await self._reader.readexactly(_MESSAGE.size))
            except TimeoutError:
                raise TransferError(f"the peer was silent for {self.deadline_s:g} s") from None
            except (OSError, EOFError):
                raise TransferError("the peer has gone") from None
            self.last_heard_s = time.monotonic()
            if kind == expected:
                return identifier, number
            if kind == MessageType.LOCKED and self._group:
                self._group.note_peer_locked()
            elif kind != MessageType.HEARTBEAT:
                raise TransferError("the peer does not follow the protocol")

    def announce_locked(self) -> None:
        self.send(MessageType.LOCKED)

    async def is_earlier(self, device_lock: DeviceLock, rank: int) -> bool:
        """Whether this end takes its device's lock before the other end does."""
        self.send(MessageType.ORDER, number=device_lock.order)
        _, theirs = await self.recv(MessageType.ORDER)
        if device_lock.order == theirs:
            return rank == SENDER
        return device_lock.order < theirs

    def form(
        self,
        backend: Backend,
        rank: int,
        open_store: Callable[[], distributed.Store],
        device_lock: DeviceLock,
        *,
        earlier: bool,
    ) -> None:
        self._group = GroupThread(backend, rank, open_store, self, device_lock, earlier=earlier)

    def enqueue(self, buffer: Staging | int, waiter: asyncio.Future[None] | None = None) -> None:
        """Queue an operation. It runs to its end whatever becomes of the waiter."""

        def done() -> None:
            if waiter and not waiter.done():
                waiter.set_result(None)

        assert self._group
        self._group.enqueue(buffer, done)

    @contextlib.contextmanager
    def waiter(self) -> Iterator[asyncio.Future[None]]:
        """A future that fails if the link does."""
        if self.failure:
            raise TransferError(self.failure)
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            yield waiter
        finally:
            self._waiters.remove(waiter)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or f"nccl: {reason}"
        self._writer.close()
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(TransferError(self.failure))

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self.deadline_s / _HEARTBEATS_PER_DEADLINE)
            self.send(MessageType.HEARTBEAT)

    async def end(self) -> None:
        self.fail("the link was closed")
        if self._group:
            await self._group.abort()
