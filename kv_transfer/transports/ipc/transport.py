"""The `ipc` transport. The sender gathers into its own staging, and the receiver scatters straight out of that.

Each transfer has a connection, on which only places in the staging are told:

    receiver  MAPPED                    once, before the first piece is ready
    sender    READY part, start, size   for up to four parts at a time
    receiver  TAKEN part
    sender    WHOLE                     the piece's end

The receiver writes to nothing of the sender's. One that is slow or frozen soon loses its slots to other transfers, and
may then read another's bytes. The sender knows that by the time of the TAKEN, and sends that part again. So only WHOLE
vouches for a piece.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from kv_transfer.transports.base import BlockBatch, OpenTransfer, Staging, TransferError
from kv_transfer.transports.connections import Listener, dial, receive_into, socket_errors
from kv_transfer.transports.ipc.mappings import CannotMap, Mappings
from kv_transfer.transports.ipc.memory import Region, SharedMemory
from kv_transfer.transports.ipc.staging import ALIGNMENT, Slot, Slots
from kv_transfer.transports.overlap import run_together, stall_deadline
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb

_PARTS_AT_ONCE = 4
_PATIENCE_S = 0.25  # for which a slot is its receiver's alone. It doubles each time that a part is sent again.
_LABEL_BYTES = 16
_WIRE = struct.Struct("<BIQQ")


class Kind(IntEnum):
    MAPPED = 1
    NOT_MAPPED = 2
    READY = 3
    TAKEN = 4
    WHOLE = 5


class Message(NamedTuple):
    kind: int
    part: int = 0
    start: int = 0
    size_bytes: int = 0


class IpcTransport:
    """Raises `CannotMap` out of `receiving`, and out of the first send, if the sender's memory cannot be opened."""

    name = "ipc"

    def __init__(self, host: str, advertised_host: str, memory: SharedMemory) -> None:
        label = secrets.token_bytes(_LABEL_BYTES)
        size_bytes = ALIGNMENT + memory.staging_bytes
        try:
            self._region, handle = memory.export(size_bytes, label)
        except (OSError, RuntimeError) as error:
            raise SetupError(f"No memory can be shared for ipc ({error}). Use --transport tcp.") from None
        self._part_bytes = memory.part_bytes
        self._slots = Slots(memory.staging_bytes)
        self._listener = Listener(host, advertised_host)
        self.mappings = Mappings(memory)
        self.address = pb.IpcAddress(
            listener=self._listener.address,
            watch_id=self._listener.watch_id,
            handle=handle,
            label=label,
            size_bytes=size_bytes,
            part_bytes=memory.part_bytes,
        ).SerializeToString()

    @contextlib.asynccontextmanager
    async def sending(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        line: _Line | None = None

        async def send(piece: BlockBatch) -> None:
            nonlocal line
            line = line or await _accept(arrival)
            with line.ended_by_failure():
                await _Sender(line, self._slots, self._region.data, piece.split(self._part_bytes)).run()

        with self._listener.expecting(transfer_id) as arrival:
            yield OpenTransfer(send, self.name)

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        sender = pb.IpcAddress.FromString(peer)

        async def receive(piece: BlockBatch) -> None:
            with line.ended_by_failure():
                await _Receiver(line, staging, piece.split(sender.part_bytes)).run()

        async with contextlib.AsyncExitStack() as stack:
            line = _Line(await stack.enter_async_context(dial(sender.listener, transfer_id)))
            try:
                staging = await stack.enter_async_context(self.mappings.of(sender))
            except CannotMap:
                line.say(Message(Kind.NOT_MAPPED))
                raise
            line.say(Message(Kind.MAPPED))
            yield OpenTransfer(receive, self.name)

    async def close(self) -> None:
        await self._listener.close()
        await self.mappings.close()
        self._region.close()


class _Line:
    """A transfer's connection. At most a few messages are unanswered, so saying one never waits."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.hearing = asyncio.Lock()

    def say(self, message: Message) -> None:
        with socket_errors():
            self._connection.sendall(_WIRE.pack(*message))

    async def hear(self, *kinds: Kind) -> Message:
        buffer = memoryview(bytearray(_WIRE.size))
        count = 0
        with socket_errors(), contextlib.suppress(BlockingIOError):
            count = self._connection.recv_into(buffer)  # one that is there already costs no turn of the event loop
        if count < len(buffer):
            async with stall_deadline():
                await receive_into(self._connection, [buffer[count:]])
        message = Message(*_WIRE.unpack(buffer))
        if message.kind not in kinds:
            raise TransferError("ipc: the peer does not follow the protocol")
        return message

    @contextlib.contextmanager
    def ended_by_failure(self) -> Iterator[None]:
        """After a piece that did not end well, no later message can be taken for part of another."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            raise


async def _accept(arrival: asyncio.Future[socket.socket]) -> _Line:
    async with stall_deadline():
        line = _Line(await arrival)
    greeting = await line.hear(Kind.MAPPED, Kind.NOT_MAPPED)
    if greeting.kind == Kind.NOT_MAPPED:
        raise CannotMap("the receiver cannot open this worker's memory")
    return line


class _Sender:
    """Sends one piece."""

    def __init__(self, line: _Line, slots: Slots, staging: Staging, parts: Sequence[BlockBatch]) -> None:
        self._line = line
        self._slots = slots
        self._staging = staging
        self._parts = parts
        self._unsent = deque(range(len(parts)))
        self._resends = Counter[int]()
        self._staged: dict[int, Slot] = {}  # by part, like the next
        self._timers: dict[int, asyncio.TimerHandle] = {}

    async def run(self) -> None:
        try:
            await run_together([self._send_unsent() for _ in self._parts[:_PARTS_AT_ONCE]])
        finally:
            for timer in self._timers.values():
                timer.cancel()
            for slot in self._staged.values():
                self._slots.forget(slot)
        self._line.say(Message(Kind.WHOLE))

    async def _send_unsent(self) -> None:
        while self._unsent:
            await self._stage(self._unsent.popleft())
            async with self._line.hearing:
                taken = await self._line.hear(Kind.TAKEN)
            self._settle(taken.part)

    async def _stage(self, index: int) -> None:
        part = self._parts[index]
        async with stall_deadline():
            slot = self._staged[index] = await self._slots.take(part.size_bytes)
        await part.gather(self._staging[slot.start : slot.end])
        patience_s = _PATIENCE_S * 2 ** self._resends[index]
        self._timers[index] = asyncio.get_running_loop().call_later(patience_s, self._slots.give_back, slot)
        self._line.say(Message(Kind.READY, index, slot.start, part.size_bytes))

    def _settle(self, index: int) -> None:
        if index not in self._timers:
            raise TransferError("ipc: the receiver took a part that was not ready")
        self._timers.pop(index).cancel()
        slot = self._staged.pop(index)
        self._slots.forget(slot)
        if slot.overwritten:
            self._resends[index] += 1
            self._unsent.append(index)


class _Receiver:
    """Receives one piece."""

    def __init__(self, line: _Line, staging: Region, parts: Sequence[BlockBatch]) -> None:
        self._line = line
        self._staging = staging
        self._parts = parts
        self._missing = set(range(len(parts)))
        self._whole = False

    async def run(self) -> None:
        await run_together([self._take_ready() for _ in self._parts[:_PARTS_AT_ONCE]])
        if self._missing:
            raise TransferError("a piece came short")

    async def _take_ready(self) -> None:
        while ready := await self._next_ready():
            await self._parts[ready.part].scatter(self._staging.data[ready.start : ready.start + ready.size_bytes])
            self._missing.discard(ready.part)
            self._line.say(Message(Kind.TAKEN, ready.part))

    async def _next_ready(self) -> Message | None:
        """None once the piece is whole."""
        async with self._line.hearing:
            if self._whole:
                return None
            message = await self._line.hear(Kind.READY, Kind.WHOLE)
            if message.kind == Kind.WHOLE:
                self._whole = True
                return None
        if message.part >= len(self._parts) or message.size_bytes != self._parts[message.part].size_bytes:
            raise TransferError("ipc: a piece has another size than was asked for")
        if message.start % ALIGNMENT or not ALIGNMENT <= message.start <= len(self._staging.data) - message.size_bytes:
            raise TransferError("ipc: the sender named a place outside its staging")
        return message
