"""The way from one sender to one receiver: a process group for the bytes, and a socket that puts them in order.

NCCL has no tags, and matches sends and receives by their order alone. So the receiver says ASK when a transfer has a
buffer ready, and the sender says COMING just as it queues that part. The receiver queues a receive for each COMING,
into scratch memory if its transfer has ended meanwhile. Both queues then have the order of the COMINGs, whichever
transfers stall or are cancelled, and no operation starts before its partner is about to. Each end then says HOLDING
once it has its device's turn for that operation (see turns.py).

The socket also shows a peer's death at once, and its beats show a frozen peer. Either ends the link and its group.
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
_BEATS_A_DEADLINE = 20


class Kind(IntEnum):
    HELLO = 1  # receiver: the token from the sender's address
    STORE = 2  # sender: the port at which the group is formed
    ASK = 3  # receiver: a transfer's id
    COMING = 4  # sender: a part's id, and its size
    BEAT = 5
    ORDER = 6  # both: its worker's place among all workers
    HOLDING = 7  # both


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, deadline_s: float) -> None:
        self._reader, self._writer, self.deadline_s = reader, writer, deadline_s
        self._rank: GroupThread | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self.failure: str | None = None
        self.heard_s = time.monotonic()

    def say(self, kind: Kind, name: bytes = b"", number: int = 0) -> None:
        if not self._writer.is_closing():
            self._writer.write(_MESSAGE.pack(kind, name, number))

    async def hear(self, expected: Kind) -> tuple[bytes, int]:
        while True:
            try:
                async with asyncio.timeout(self.deadline_s):
                    kind, name, number = _MESSAGE.unpack(await self._reader.readexactly(_MESSAGE.size))
            except TimeoutError:
                raise TransferError(f"the peer was silent for {self.deadline_s:g} s") from None
            except (OSError, EOFError):
                raise TransferError("the peer has gone") from None
            self.heard_s = time.monotonic()
            if kind == expected:
                return name, number
            if kind == Kind.HOLDING and self._rank:
                self._rank.note_peer_holding()
            elif kind != Kind.BEAT:
                raise TransferError("the peer does not follow the protocol")

    def say_holding(self) -> None:
        self.say(Kind.HOLDING)

    async def is_earlier(self, device_lock: DeviceLock, rank: int) -> bool:
        """Whether this end takes its turn before the other."""
        self.say(Kind.ORDER, number=device_lock.order)
        _, theirs = await self.hear(Kind.ORDER)
        return rank == SENDER if device_lock.order == theirs else device_lock.order < theirs

    def form(
        self,
        backend: Backend,
        rank: int,
        open_store: Callable[[], distributed.Store],
        device_lock: DeviceLock,
        *,
        earlier: bool,
    ) -> None:
        self._rank = GroupThread(backend, rank, open_store, self, device_lock, earlier=earlier)

    def move(self, buffer: Staging | int, waiter: asyncio.Future[None] | None = None) -> None:
        """Queue an operation. It runs to its end whatever becomes of the waiter."""

        def done() -> None:
            if waiter and not waiter.done():
                waiter.set_result(None)

        assert self._rank
        self._rank.move(buffer, done)

    @contextlib.contextmanager
    def waiter(self) -> Iterator[asyncio.Future[None]]:
        """A future that fails if the link does."""
        if self.failure:
            raise TransferError(self.failure)
        self._waiters.add(waiter := asyncio.get_running_loop().create_future())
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

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(self.deadline_s / _BEATS_A_DEADLINE)
            self.say(Kind.BEAT)

    async def end(self) -> None:
        self.fail("the link was closed")
        if self._rank:
            await self._rank.abort()
