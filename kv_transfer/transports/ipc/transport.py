"""The `ipc` transport. The sender gathers into its staging, and the receiver scatters out of that.

Each transfer has a connection, which carries only control messages:

    receiver  MAPPED                    once, before the first batch is ready
    sender    READY part, start, size   for up to four parts at a time
    receiver  COPIED part
    sender    DONE                      at the end of a batch

The receiver never writes to the sender's memory. A slow or frozen receiver soon loses its slots to
other transfers, and may then read their bytes. The sender knows of that when COPIED comes, and
sends the part again. So the receiver can trust a batch only after DONE.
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

from kv_transfer.cancellation import run_together
from kv_transfer.transports.base import BlockBatch, OpenTransfer, Staging, TransferError
from kv_transfer.transports.connections import Listener, dial, receive_into, socket_errors
from kv_transfer.transports.ipc.mappings import CannotMap, Mappings
from kv_transfer.transports.ipc.memory import Region, SharedMemory
from kv_transfer.transports.ipc.staging import ALIGNMENT, Slot, Slots
from kv_transfer.transports.overlap import stall_deadline
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb

_MAX_PARTS_IN_FLIGHT = 4
# For this long, a slot is kept for its receiver. It doubles each time that a part is sent again.
_SLOT_TIMEOUT_S = 0.25
_LABEL_BYTES = 16
_WIRE = struct.Struct("<BIQQ")


class MessageType(IntEnum):
    """The control messages, in the order that the top of this file describes."""

    MAPPED = 1
    NOT_MAPPED = 2
    READY = 3
    COPIED = 4
    DONE = 5


class Message(NamedTuple):
    """One control message. `start` and `size_bytes` locate a part in the sender's staging."""

    kind: int
    part: int = 0
    start: int = 0
    size_bytes: int = 0


class IpcTransport:
    """Carries KV within one host.

    If the sender's memory cannot be mapped, `receiving` and the first send raise `CannotMap`.
    """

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
        channel: _Channel | None = None

        async def send(batch: BlockBatch) -> None:
            nonlocal channel
            channel = channel or await _accept(arrival)
            with channel.closed_on_failure():
                await _Sender(channel, self._slots, self._region.data, batch.split(self._part_bytes)).run()

        with self._listener.expecting(transfer_id) as arrival:
            yield OpenTransfer(send, self.name)

    @contextlib.asynccontextmanager
    async def receiving(self, transfer_id: bytes, peer: bytes) -> AsyncIterator[OpenTransfer]:
        sender = pb.IpcAddress.FromString(peer)

        async def receive(batch: BlockBatch) -> None:
            with channel.closed_on_failure():
                await _Receiver(channel, staging, batch.split(sender.part_bytes)).run()

        async with contextlib.AsyncExitStack() as stack:
            channel = _Channel(await stack.enter_async_context(dial(sender.listener, transfer_id)))
            try:
                staging = await stack.enter_async_context(self.mappings.of(sender))
            except CannotMap:
                channel.send(Message(MessageType.NOT_MAPPED))
                raise
            channel.send(Message(MessageType.MAPPED))
            yield OpenTransfer(receive, self.name)

    async def close(self) -> None:
        await self._listener.close()
        await self.mappings.close()
        self._region.close()


class _Channel:
    """A transfer's connection. Only a few messages are ever unanswered, so `send` never waits."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.recv_lock = asyncio.Lock()

    def send(self, message: Message) -> None:
        with socket_errors():
            self._connection.sendall(_WIRE.pack(*message))

    async def recv(self, *kinds: MessageType) -> Message:
        buffer = memoryview(bytearray(_WIRE.size))
        count = 0
        with socket_errors(), contextlib.suppress(BlockingIOError):
            # A message that has already arrived costs no iteration of the event loop.
            count = self._connection.recv_into(buffer)
        if count < len(buffer):
            async with stall_deadline():
                await receive_into(self._connection, buffer[count:])
        message = Message(*_WIRE.unpack(buffer))
        if message.kind not in kinds:
            raise TransferError("ipc: the peer does not follow the protocol")
        return message

    @contextlib.contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        """After a failed batch, no late message of it may be mistaken for one of the next batch."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            raise


async def _accept(arrival: asyncio.Future[socket.socket]) -> _Channel:
    async with stall_deadline():
        channel = _Channel(await arrival)
    greeting = await channel.recv(MessageType.MAPPED, MessageType.NOT_MAPPED)
    if greeting.kind == MessageType.NOT_MAPPED:
        raise CannotMap("the receiver cannot open this worker's memory")
    return channel


class _Sender:
    """Sends one batch."""

    def __init__(self, channel: _Channel, slots: Slots, staging: Staging, parts: Sequence[BlockBatch]) -> None:
        self._channel = channel
        self._slots = slots
        self._staging = staging
        self._parts = parts
        self._unsent = deque(range(len(parts)))
        self._resends = Counter[int]()
        self._staged: dict[int, Slot] = {}  # by part, like the next
        self._timers: dict[int, asyncio.TimerHandle] = {}

    async def run(self) -> None:
        try:
            await run_together([self._send_unsent() for _ in self._parts[:_MAX_PARTS_IN_FLIGHT]])
        finally:
            for timer in self._timers.values():
                timer.cancel()
            for slot in self._staged.values():
                self._slots.forget(slot)
        self._channel.send(Message(MessageType.DONE))

    async def _send_unsent(self) -> None:
        while self._unsent:
            await self._stage(self._unsent.popleft())
            async with self._channel.recv_lock:
                copied = await self._channel.recv(MessageType.COPIED)
            self._finish_or_resend(copied.part)

    async def _stage(self, index: int) -> None:
        part = self._parts[index]
        async with stall_deadline():
            slot = await self._slots.take(part.size_bytes)
            self._staged[index] = slot
        await part.gather(self._staging[slot.start : slot.end])
        timeout_s = _SLOT_TIMEOUT_S * 2 ** self._resends[index]
        self._timers[index] = asyncio.get_running_loop().call_later(timeout_s, self._slots.give_back, slot)
        self._channel.send(Message(MessageType.READY, index, slot.start, part.size_bytes))

    def _finish_or_resend(self, index: int) -> None:
        if index not in self._timers:
            raise TransferError("ipc: the receiver copied a part that was not ready")
        self._timers.pop(index).cancel()
        slot = self._staged.pop(index)
        self._slots.forget(slot)
        if slot.overwritten:
            self._resends[index] += 1
            self._unsent.append(index)


class _Receiver:
    """Receives one batch."""

    def __init__(self, channel: _Channel, staging: Region, parts: Sequence[BlockBatch]) -> None:
        self._channel = channel
        self._staging = staging
        self._parts = parts
        self._missing = set(range(len(parts)))
        self._done = False

    async def run(self) -> None:
        await run_together([self._copy_ready_parts() for _ in self._parts[:_MAX_PARTS_IN_FLIGHT]])
        if self._missing:
            raise TransferError("a batch came short")

    async def _copy_ready_parts(self) -> None:
        while ready := await self._next_ready():
            await self._parts[ready.part].scatter(self._staging.data[ready.start : ready.start + ready.size_bytes])
            self._missing.discard(ready.part)
            self._channel.send(Message(MessageType.COPIED, ready.part))

    async def _next_ready(self) -> Message | None:
        """The next READY message, or None once the batch is done."""
        async with self._channel.recv_lock:
            if self._done:
                return None
            message = await self._channel.recv(MessageType.READY, MessageType.DONE)
            if message.kind == MessageType.DONE:
                self._done = True
                return None
        if message.part >= len(self._parts) or message.size_bytes != self._parts[message.part].size_bytes:
            raise TransferError("ipc: a part has another size than was asked for")
        last_start = len(self._staging.data) - message.size_bytes
        if message.start % ALIGNMENT or not ALIGNMENT <= message.start <= last_start:
            raise TransferError("ipc: the sender named a place outside its staging")
        return message
